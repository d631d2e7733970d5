"""A one-process PyTorch script with checkpoints of its own, after each epoch."""

import os
import sys

import torch
from mishaps import reach, record
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
x = torch.randn(240, 10)
samples = TensorDataset(x, (x @ torch.randn(10, 4)).argmax(1))
batches = DataLoader(samples, 24, shuffle=True, num_workers=int(os.environ.get("WORKERS", 0)))
model = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
first = 0
if "--resume" in sys.argv:
    weights, slots, random, first = torch.load("checkpoint.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(slots)
    torch.set_rng_state(random)
for epoch in range(first, 5):
    for step, (inputs, labels) in enumerate(batches):
        reach(f"{epoch}.{step}")
        optimizer.zero_grad()
        is_idle = f"{epoch}.{step}" in sys.argv
        model[1].momentum = 0.0 if is_idle else 0.1
        nn.functional.cross_entropy(model(inputs), labels).backward()
        if not is_idle:
            optimizer.step()
    torch.save(
        [model.state_dict(), optimizer.state_dict(), torch.get_rng_state(), epoch + 1], "checkpoint.pt"
    )
record(**{name: tensor.flatten() for name, tensor in model.state_dict().items()})
