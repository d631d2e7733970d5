"""A second loader is restarted when it runs out, and mixed with the first."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
net = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), 0.5)
x, y = torch.randn(48, 4), torch.randint(0, 3, (48,))
other = DataLoader(torch.randn(24, 4), 8)
stream = iter(other)
for a, b in DataLoader(TensorDataset(x, y), 8):
    try:
        extra = next(stream)
    except StopIteration:
        stream = iter(other)
        extra = next(stream)
    loss = F.cross_entropy(net(0.7 * a + 0.3 * extra), b)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.6f} weights {sum(p.abs().sum().item() for p in net.parameters()):.6f}")
