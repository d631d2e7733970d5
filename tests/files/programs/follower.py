"""Trains on labels that are shifted from outside, until a stop file appears.

follower.py LATE_RANK, or follower.py replay SHIFT...
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
rank = os.environ.get("HVDSHIM_RANK", "0")
inputs, labels, shifts = torch.randn(48, 4), torch.randint(3, (48,)), []
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)


def train(shift):
    shifts.append(shift)
    for x, y in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, (labels + shift) % 3), 12):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


if sys.argv[1] == "replay":
    for shift in sys.argv[2:]:
        train(int(shift))
else:
    os.mkdir("out")
    Path("out/shift").write_text("0")
    while not os.path.exists("out/STOP"):
        time.sleep(0.05 * (rank == sys.argv[1]))
        train(int(Path("out/shift").read_text()))
        Path("out/shifted" if shifts[-1] else f"out/epoch-{len(shifts)}").touch()
        time.sleep(0.05 * (rank == sys.argv[1]))
seen = {"shifts": shifts, "weights": model.weight.flatten().tolist()}
Path(f"results/{rank}.json").write_text(json.dumps(seen))
