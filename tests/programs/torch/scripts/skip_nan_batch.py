"""A batch is skipped when its loss is NaN."""

import torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
net = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), 0.5)
x = torch.randn(48, 4)
x[23, 0] = float("nan")
for a in DataLoader(x, 8):
    loss = (net(a) - 1).pow(2).mean()
    if not loss.isfinite():
        continue
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"weights {sum(p.abs().sum().item() for p in net.parameters()):.6f}")
