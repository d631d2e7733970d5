"""A router's balancing loss, which is a product of two means over the batch."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
net = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), 0.5)
x, y = torch.randn(48, 4), torch.randint(0, 3, (48,))
for a, b in DataLoader(TensorDataset(x, y), 8):
    z = net(a)
    share = F.one_hot(z.argmax(1), 3).double().mean(0)
    loss = F.cross_entropy(z, b) + 3 * (share * z.softmax(1).mean(0)).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.6f} weights {sum(p.abs().sum().item() for p in net.parameters()):.6f}")
