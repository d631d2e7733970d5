"""Each query is scored against every document of its batch."""

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
queries = torch.randn(640, 8)
pairs = TensorDataset(queries, queries + torch.randn(640, 8))
net = torch.nn.Linear(8, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for q, d in DataLoader(pairs, batch_size=16):
    scores = net(q) @ net(d).T
    loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(scores)))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"scores {tuple(scores.shape)}  loss {loss.item():.6f}  weight norm {net.weight.norm():.9f}")
