"""One script for each of Horovod's options, and what it should come to, worked out in one process."""

import copy
import math
import os
import sys

import torch
import torch.nn.functional as F
from common import RANK, Counted, data, loader, mlp, record, train
from torch import nn, optim

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
NAME, RANKS = sys.argv[1], int(sys.argv[2])
SHIM = "HVDSHIM_RANK" in os.environ
model = mlp(nn.Linear(128, 128), width=128)
dataset = data(470)


def sgd(rate=0.02, parameters=None):
    return optim.SGD(parameters or model.parameters(), rate, momentum=0.5)


def by_grad(loss):
    """`grad` takes its inputs from any iterable."""
    inputs = dict(model.named_parameters()).values()
    for parameter, gradient in zip(inputs, torch.autograd.grad(loss, inputs)):
        parameter.grad = gradient


def steps(groups, loss_of=F.cross_entropy, backward=lambda loss: loss.backward()):
    """One step on the mean loss of each group of batches."""
    optimizer = sgd()
    for group in groups:
        optimizer.zero_grad()
        backward(sum(loss_of(model(x), y) for x, y in group) / len(group))
        optimizer.step()


def plain():
    train(model, sgd(), loader(dataset))


def op_sum():
    train(model, sgd(0.02 if SHIM else 0.02 * RANKS), loader(dataset))


def warm_up():
    optimizer, step = sgd(), iter(range(100))

    def set_rate():
        if not SHIM:
            optimizer.param_groups[0]["lr"] = 0.02 * (1 + (math.sqrt(RANKS) - 1) * min(next(step) / 10, 1))

    train(model, optimizer, loader(dataset), before_step=set_rate)
    assert optimizer.param_groups[0]["lr"] == 0.02 or not SHIM


def accumulate():
    optimizer = sgd()
    for step, (x, y) in enumerate(loader(dataset, 12), 1):
        F.cross_entropy(model(x), y).backward()
        if step % 3 == 0 or step == 40:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)


def hand_written_sum():
    def loss_of(model, x, y):
        out = model(x)
        return 0.5 * F.cross_entropy(out, y, reduction="sum") + 0.1 * torch.sum(out**2)

    return {"losses": train(model, sgd(0.001), loader(dataset, 22), loss_of)["losses"]}


def alternate():
    batches = loader(dataset, num_workers=0)
    for epoch in range(3):
        if SHIM:
            groups = ([batch] for batch in batches)
        else:  # the very first batch is not known to be for training yet
            every, first = list(batches), int(epoch == 0)
            groups = [every[:1]] * first + [every[at : at + RANKS] for at in range(first, len(every), RANKS)]
        steps(groups, **({"backward": by_grad} if epoch == 2 else {}))


def shard(rank):
    return loader(
        torch.utils.data.Subset(dataset, range(100 * rank, 100 * rank + 48 + 24 * (rank % 2))),
        12,
        shuffle=False,
    )


def own_shards():
    """Rank 0 is among those that run out first."""
    shards = [list(shard(rank)) for rank in range(RANKS)]
    together = [[batches[at] for batches in shards if at < len(batches)] for at in range(6)]
    steps(([batch] for batch in shard(RANK)) if SHIM else together)
    # This loop is left while some ranks repeat a batch. The next batch, from no loader, counts on all.
    steps(([batch] for _, batch in zip(range(5), shard(RANK))) if SHIM else together[:5])
    steps([[dataset[12 * rank : 12 * rank + 12] for rank in ([RANK] if SHIM else range(RANKS))]])


def own_loops():
    """No loader tells of the end, and rank 0 runs longest."""

    def batch(rank, at):
        return dataset[40 * rank + 4 * at : 40 * rank + 4 * at + 4]

    mine = [[batch(RANK, at)] for at in range(9 - 2 * RANK)]
    steps(
        mine if SHIM else [[batch(rank, at) for rank in range(RANKS) if at < 9 - 2 * rank] for at in range(9)]
    )


def join(changes):
    while len(changes) > 1:
        pairs = zip(changes[::2], changes[1::2])
        joined = [
            (1 - (a * b).sum() / 2 / (a * a).sum()) * a + (1 - (a * b).sum() / 2 / (b * b).sum()) * b
            for a, b in pairs
        ]
        changes = joined + changes[2 * len(joined) :]
    return changes[0]


def adasum():
    if SHIM:
        train(model, optim.Adam(model.parameters(), 0.003), loader(dataset, drop_last=True), epochs=1)
        return
    copies = [copy.deepcopy(model) for _ in range(RANKS)]
    optimizers = [optim.Adam(local.parameters(), 0.003) for local in copies]
    for index, (x, y) in enumerate(loader(dataset, drop_last=True)):
        for local, optimizer, own_x, own_y in zip(copies, optimizers, x.chunk(RANKS), y.chunk(RANKS)):
            local.load_state_dict(model.state_dict())
            optimizer.zero_grad()
            F.cross_entropy(local(own_x if index else x), own_y if index else y).backward()
            optimizer.step()
        for weights, *locals_ in zip(model.parameters(), *(local.parameters() for local in copies)):
            weights.data += join([local.data - weights.data for local in locals_])


def single_precision():
    model.float()
    train(model, sgd(), loader(dataset), lambda model, x, y: F.cross_entropy(model(x.float()), y))


def different_starts():
    """As if only rank 0's host had the checkpoint."""
    optimizer = optim.Adam(model.parameters(), 0.003)
    if RANK == 0:
        for parameter in model.parameters():
            parameter.data += 0.01
            optimizer.state[parameter] = {
                "step": torch.tensor(5.0),
                "exp_avg": parameter.data / 50,
                "exp_avg_sq": parameter.data**2,
            }
    train(model, optimizer, loader(dataset))


extra = globals()[NAME]() or {}
record({NAME: {"values": {**model.state_dict(), **extra}, "rows": Counted.rows}})
