"""An epoch's loss, accuracy and count of samples."""

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
points = torch.randn(640, 4)
data = TensorDataset(points, (points[:, 0] > 0).long())
net = torch.nn.Linear(4, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.5)
total = right = seen = 0
for x, y in DataLoader(data, batch_size=16):
    out = net(x)
    loss = torch.nn.functional.cross_entropy(out, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    total += loss.item() * len(x)
    right += (out.argmax(1) == y).sum().item()
    seen += len(x)
print(f"seen {seen}/{len(data)}  loss {total / len(data):.4f}  accuracy {right / len(data):.3f}")
print(f"norm {net.weight.norm():.9f}")
