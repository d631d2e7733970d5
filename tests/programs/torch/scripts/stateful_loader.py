"""A subclass of DataLoader, from torchdata."""

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
net = torch.nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), 0.5)
for a, b in StatefulDataLoader(TensorDataset(torch.randn(320, 4), torch.randint(0, 3, (320,))), 8):
    loss = F.cross_entropy(net(a), b)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.6f} last batch {len(a)}")
