"""A one-process script, one of whose ranks is killed at a random moment.

mortal.py SEED DEATHS [workers]

With an even seed that is anywhere in a step, and with an odd one while its gradients are being summed.
"""

import ctypes
import hashlib
import os
import random
import signal
import sys
import time

import torch
from mishaps import RANK, SIZE, record
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 40


def die_in(seconds):
    """By the kernel's timer, so also in the middle of a reduction."""
    libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
    event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL)
    assert libc.timer_create(1, event, ctypes.byref(timer)) == 0
    assert (
        libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 0, 1 + int(min(seconds, 0.9) * 1e9)), None)
        == 0
    )


fate = random.Random(int(sys.argv[1]))
victims = fate.sample(range(1, SIZE), int(sys.argv[2])) if os.environ["HVDSHIM_RESTARTS"] == "0" else []
deaths = {victim: (fate.randrange(3, 8) + 10 * turn, fate.random()) for turn, victim in enumerate(victims)}

torch.manual_seed(0)
x = torch.randn(24 * STEPS, 10)
samples = TensorDataset(x, (x @ torch.randn(10, 4)).argmax(1))
# Summing its gradients is much of a step.
model = nn.Sequential(
    nn.Linear(10, 768), nn.BatchNorm1d(768), nn.ReLU(), nn.Linear(768, 768), nn.Linear(768, 4)
)
optimizer = torch.optim.SGD(model.parameters(), 0.02)
rows, losses, starts, lengths = [], [], [], []
in_sum = int(sys.argv[1]) % 2


def begin(*_):
    starts.append(time.monotonic())
    if RANK in deaths and len(rows) == deaths[RANK][0]:
        die_in(deaths[RANK][1] * min(lengths[1:]))


if in_sum:
    model[0].weight.register_hook(begin)
for inputs, labels in DataLoader(samples, 24, num_workers=int("workers" in sys.argv)):
    if not in_sum:
        begin()
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    lengths.append(time.monotonic() - starts[-1])
    optimizer.step()
    rows.append(len(getattr(inputs, "rows", inputs)))  # of the shim's tensor
    losses.append(loss.item())
state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
record(digest=hashlib.sha256(state).hexdigest(), rows=rows, losses=losses, victims=victims, rank=RANK)
