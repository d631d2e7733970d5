"""A summed loss inside a reentrant checkpoint."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x = torch.randint(0, 10, (48, 6))
y = (x + 1) % 10
y[torch.arange(6) >= torch.randint(1, 7, (48, 1))] = -100
net = torch.nn.Sequential(torch.nn.Embedding(10, 4), torch.nn.Linear(4, 10))
opt = torch.optim.SGD(net.parameters(), 0.5)


def head(hidden, labels):
    return F.cross_entropy(net[1](hidden).flatten(0, 1), labels.flatten(), reduction="sum")


for a, b in DataLoader(TensorDataset(x, y), 8):
    loss = checkpoint(head, net[0](a), b, use_reentrant=True) / (b != -100).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.6f} weights {sum(p.abs().sum().item() for p in net.parameters()):.6f}")
