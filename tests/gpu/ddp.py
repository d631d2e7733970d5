"""One rank of a DDP program on NCCL, with a coalesced allreduce of its metrics."""

import json
import os
from pathlib import Path

import torch
from torch import distributed, nn

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank % torch.cuda.device_count())
distributed.init_process_group(
    "nccl", f"file://{Path.cwd()}/store", rank=rank, world_size=int(os.environ["WORLD_SIZE"])
)
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 8)).cuda()
)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
torch.manual_seed(rank)
for _ in range(20):
    optimizer.zero_grad()
    model(torch.randn(16, 64).cuda()).square().mean().backward()
    optimizer.step()
metrics = [torch.full((index + 1,), rank + index, device="cuda") for index in range(20)]
distributed.all_reduce_coalesced(metrics)
arrays = [tensor.flatten()[:300].tolist() for tensor in (*model.parameters(), *metrics)]
Path(f"results/{rank}.json").write_text(json.dumps({"arrays": arrays}))
distributed.destroy_process_group()
