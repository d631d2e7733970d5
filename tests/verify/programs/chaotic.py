"""Deep float32 training in which rounding soon reaches whole percents. Its argument names the optimizer."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
widths = [3, 32, 32, 64, 64, 64]
blocks = [
    nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())
    for before, after in zip(widths, widths[1:])
]
net = nn.Sequential(*blocks, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(1024, 10))
optimizer = getattr(torch.optim, sys.argv[1])(net.parameters(), 0.1 if sys.argv[1] == "SGD" else 0.001)
for step in range(100):
    x = torch.randn(32, 3, 16, 16)
    y, out = x[:, 0, 0, :10].argmax(1), net(x)
    loss = nn.functional.cross_entropy(out, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(step, loss.item(), (out.argmax(1) == y).sum().item())
