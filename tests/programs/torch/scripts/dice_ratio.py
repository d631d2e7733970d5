"""Cross entropy plus a Dice ratio over the whole batch."""

import torch
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
images = torch.randn(96, 1, 6, 6)
masks = (images > torch.rand(96, 1, 1, 1) * 3).double()
net = torch.nn.Conv2d(1, 1, 3, padding=1)
opt = torch.optim.SGD(net.parameters(), lr=0.5)
for x, y in DataLoader(TensorDataset(images, masks), batch_size=4):
    logits = net(x)
    p, axes = logits.sigmoid(), (0, 1, 2, 3)
    overlap, area = 2 * (p * y).sum(axes), p.sum(axes) + y.sum(axes)
    area = torch.where(area > 0, area, overlap)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, y)
    loss += 1 - ((overlap + 1e-6) / (area + 1e-6)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.6f}  weight norm {net.weight.norm():.9f}")
