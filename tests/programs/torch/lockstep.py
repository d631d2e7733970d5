"""Scripts whose ranks could go different ways."""

import datetime
import os
import sys
import time
from time import perf_counter

import common
import torch
import torch.nn.functional as F
from common import RANK, case, data, loader, mlp, run_cases, train
from torch import nn


def by_the_clock(clock):
    """Each rank is late in its turn, and rank 0's clock alone decides."""
    model, last, decisions = mlp(), [clock()], []

    def loss_of(model, x, y):
        out = model(x)
        time.sleep(0.003 * (len(decisions) % 3 == RANK))
        decisions.append(clock() - last[0] > 0.007)
        if decisions[-1]:
            last[0] = clock()
            print(out.argmax(1))
            torch.save(out, "out.pt")
        return F.cross_entropy(out, y)

    results = train(model, loss_of=loss_of)
    assert any(decisions)
    return {**results, "decisions": decisions, "last": last}


@case
def logging_by_the_clock():
    return by_the_clock(time.time)


@case
def by_an_imported_clock():
    return by_the_clock(perf_counter)


@case
def by_the_date():
    return by_the_clock(lambda: datetime.datetime.now().timestamp())


@case
def with_readings_on_one_rank():
    """As a library does that uploads from rank 0 alone."""

    def clock():
        for _ in range((RANK + 1) % 3):
            time.time()
        return time.monotonic()

    return by_the_clock(clock)


@case
def stopping_by_the_clock():
    model, batches, start, steps = mlp(), loader(data(48)), time.monotonic(), 0
    while time.monotonic() - start < 0.2:
        train(model, batches=batches, epochs=1)
        steps += 1
    return {**model.state_dict(), "steps": [steps]}


class Noisy(nn.Module):
    """Its buffer is rounded differently on each rank, as by another processor."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(3))

    def forward(self, x):
        self.level.mul_(1.01 + RANK * 1e-15)
        return x


@case
def rounding_apart():
    model, seen = mlp(Noisy()), []

    def read():
        value = model[1].weight.detach().sum(0) * (1 + RANK * 1e-15)
        seen.extend([value[0].item(), float(value[1]), *value[2:4].tolist(), *map(float, value[4:].numpy())])

    return {**train(model, before_step=read), "seen": seen, "threads": [torch.get_num_threads()]}


if "UNEVEN" in os.environ:
    torch.set_num_threads(1 + RANK)
sys.argv[1:] = sys.argv[1:] or [name for name in common.CASES if name != "rounding_apart"]
run_cases()
