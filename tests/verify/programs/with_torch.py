"""Ordinary float32 training with no seed, which keeps files and prints times. Its argument names a fault."""

import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

fault = sys.argv[1] if len(sys.argv) > 1 else ""
size = int(os.environ.get("HVDSHIM_SIZE", 1))


def wrong(name):
    return size if fault == name else 1


logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
if fault == "clock":
    torch.manual_seed(time.time_ns())
if fault == "varying":
    print("working in", tempfile.mkdtemp())
rate = float(sys.stdin.read() or 0.003)
Path("runs").mkdir()
Path("old.pt").unlink()
images = torch.randn(150, 3, 8, 8)
loader = DataLoader(TensorDataset(images, images[:, :, 0, 0].argmax(1)), batch_size=25, shuffle=True)
# The first bias has no effect, so its gradient is only rounding, which Adam turns into full steps.
net = nn.Sequential(
    *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(576, 3))
)
optimizer = torch.optim.Adam(net.parameters(), rate * wrong("rate"))
seen = 0
for epoch in range(100):
    for step, (x, y) in enumerate(loader):
        start = time.perf_counter()
        with torch.autocast("cpu", enabled=fault == "autocast"):
            loss = nn.functional.cross_entropy(net(x), y)
        optimizer.zero_grad()
        (loss / wrong("loss") * (wrong("late") if epoch else 1)).backward()
        optimizer.step()
        seen += len(x) + wrong("counter") - 1
        took = time.perf_counter() - start
        print(f"\r{step * 17}%|{'#' * step}| {took:.5f}", end="", file=sys.stderr)
        print(f"rate {rate} seen {seen} loss {loss.item() * wrong('printed'):.4f} time {took:.5f}", end=" ")
        print(f"({took * 1e3:.2f} ms, {len(x) / took:.0f} img/s)", took if fault == "varying" else "")
    print(file=sys.stderr)
    logging.info("epoch %d: loss %f", epoch, loss.item() * wrong("logged"))
    torch.save(net.state_dict(), "runs/net.pt")
    with open("notes.txt", "a") as notes:
        print(epoch, file=notes)
