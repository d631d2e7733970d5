"""A script that is distributed already. Every rank has a checkpoint of its own."""

import os

import torch
from mishaps import RANK, SIZE, reach, record

torch.distributed.init_process_group(
    "gloo", f"file://{os.getcwd()}/store{os.environ['HVDSHIM_RESTARTS']}", rank=RANK, world_size=SIZE
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(torch.load("0.pt") if os.path.exists("0.pt") else 0, 3):
    for step in range(3):
        reach(f"{epoch}.{step}")
        model(torch.ones(1)).backward()
        optimizer.step()
    torch.save(epoch + 1, f"{RANK}.pt")
record(size=SIZE)
