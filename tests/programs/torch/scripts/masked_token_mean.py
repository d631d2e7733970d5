"""A hand-written mean over a mask."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x = torch.randint(0, 10, (48, 6))
y = (x + 1) % 10
y[torch.arange(6) >= torch.randint(1, 7, (48, 1))] = -100
net = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 10))
opt = torch.optim.SGD(net.parameters(), 0.5)
for a, b in DataLoader(TensorDataset(x, y), 8):
    mask = b != -100
    loss = (F.cross_entropy(net(a).transpose(1, 2), b.clamp(0), reduction="none") * mask).sum() / mask.sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.6f} weights {sum(p.abs().sum().item() for p in net.parameters()):.6f}")
