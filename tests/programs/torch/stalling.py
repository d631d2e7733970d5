"""Rank 1 gets stuck in the named way."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
from common import RANK, WIDE, cross_entropy, mlp, train
from torch import nn

how, steps = sys.argv[1], 0


def hold_the_gil():
    ctypes.PyDLL(None).pause()


def cut_this_test_host_off():
    time.sleep(1)
    os.system("ip link set net0 down")


def stall():
    if RANK == 1 and steps == 5:
        {
            "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
            "slow": lambda: time.sleep(1.2),
            "cut": cut_this_test_host_off,
        }.get(how, hold_the_gil)()


def loss_of(model, x, y):
    global steps
    steps += 1
    if how != "backward":
        stall()
    return cross_entropy(model, x, y)


torch.set_default_dtype(torch.float64)
model = mlp(*(nn.Linear(WIDE, WIDE) for _ in range(4)), width=WIDE)
optimizer = torch.optim.SGD(model.parameters(), 0.01)  # its imports take long
if how == "backward":
    model[3].register_full_backward_pre_hook(lambda *_: stall())
Path(f"results/{RANK}.json").write_text("{}")
while len(os.listdir("results")) < 2:  # so that no rank is late by chance
    time.sleep(0.01)
if how == "start" and RANK == 1:
    hold_the_gil()
train(model, optimizer, loss_of=loss_of, epochs=1)
print("finished")
