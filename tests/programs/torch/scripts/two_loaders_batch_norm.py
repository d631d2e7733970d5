"""Two loaders feed one batch norm, and one of them is made anew in each epoch."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x, y = torch.randn(48, 4), torch.randint(0, 3, (48,))
net = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
opt = torch.optim.SGD(net.parameters(), 0.5)
other = DataLoader(torch.randn(48, 4), 8)
for _ in range(2):
    for (a, b), extra in zip(DataLoader(TensorDataset(x, y), 8), other):
        loss = F.cross_entropy(net(a), b) + F.mse_loss(net(extra / 2), extra[:, :3])
        opt.zero_grad()
        loss.backward()
        opt.step()
print(f"loss {loss.item():.6f} weights {sum(p.abs().sum().item() for p in net.parameters()):.6f}")
