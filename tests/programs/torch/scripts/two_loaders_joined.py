"""The batches of two loaders are joined, and one has a short last batch."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
net = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), 0.5)
first = DataLoader(TensorDataset(torch.randn(44, 4), torch.randint(0, 3, (44,))), 8)
second = DataLoader(TensorDataset(torch.randn(48, 4), torch.randint(0, 3, (48,))), 8)
for (a, b), (c, d) in zip(first, second):
    loss = F.cross_entropy(net(torch.cat([a, c])), torch.cat([b, d]))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.6f} weights {sum(p.abs().sum().item() for p in net.parameters()):.6f}")
