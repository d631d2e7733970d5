"""Batches are cut from one tensor, with no loader."""

import torch

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
series = torch.randn(640, 5)
net = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for start in range(0, 640, 16):
    rows = series[start : start + 16]
    loss = torch.nn.functional.mse_loss(net(rows[:, :4]), rows[:, 4:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"rows in a step {len(rows)}  norm {net.weight.norm():.9f}")
