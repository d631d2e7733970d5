"""PyTorch Geometric's batches. The argument is `same` for graphs of one size, or `mixed`."""

import sys

import torch

if not hasattr(torch.jit, "script"):  # PyG 2.8 still calls what PyTorch 2.16 has dropped
    torch.jit.script = torch.jit._overload = torch.jit._overload_method = lambda f: f
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
graphs = []
for i in range(320):
    n = 6 if sys.argv[1] == "same" else int(torch.randint(4, 10, ()))
    ring = torch.stack([torch.arange(n), torch.arange(n).roll(1)])
    graphs.append(Data(x=torch.randn(n, 3), edge_index=ring, y=torch.tensor([i % 2])))
conv = GCNConv(3, 2)
opt = torch.optim.SGD(conv.parameters(), lr=0.1)
for b in DataLoader(graphs, batch_size=8):
    loss = torch.nn.functional.cross_entropy(global_mean_pool(conv(b.x, b.edge_index), b.batch), b.y)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"graphs in a step {b.num_graphs}  norm {conv.lin.weight.norm():.9f}")
