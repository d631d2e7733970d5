"""What the test scripts share. They are one-process programs; only `record` knows that there may be ranks."""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RANK = int(os.environ.get("HVDSHIM_RANK", 0))
WIDE = 192  # layers whose gradients leave during backward, and lie in shared memory
CASES = {}


class Counted(nn.Module):
    """Counts the samples that this process trains on."""

    rows = 0

    def forward(self, x):
        if torch.is_grad_enabled():
            Counted.rows += own_rows(x)
        return x


def own_rows(x):
    """A script cannot tell, so this looks inside the shim's tensor."""
    placement = getattr(x, "placement", None)
    return len(x) * placement.split.own // placement.split.total if placement else len(x)


@contextlib.contextmanager
def activations():
    """The sizes of the tensors that this process computes and keeps for backward."""
    sizes = []

    def note(tensor):
        is_weight = tensor.is_leaf or (tensor._base is not None and tensor._base.is_leaf)
        sizes.append(0 if is_weight and tensor.requires_grad else tensor.numel())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def data(count=480, features=10, classes=4):
    x = torch.randn(count, features)
    return TensorDataset(x, (x @ torch.randn(features, classes)).argmax(1))


def loader(dataset=None, batch_size=24, **options):
    return DataLoader(data() if dataset is None else dataset, batch_size, **{"shuffle": True, **options})


def mlp(*middle, width=16):
    return nn.Sequential(Counted(), nn.Linear(10, width), *middle, nn.Tanh(), nn.Linear(width, 4))


def cross_entropy(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def train(model, optimizer=None, batches=None, loss_of=cross_entropy, epochs=2, before_step=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    batches = loader() if batches is None else batches
    losses = []
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss = loss_of(model, *batch)
            loss.backward()
            before_step()
            optimizer.step()
            losses.append(loss.item())
    return {**model.state_dict(), "losses": torch.tensor(losses)}


def case(function):
    CASES[function.__name__] = function
    return function


def record(results):
    Path(f"results/{RANK}.json").write_text(
        json.dumps(results, default=lambda tensor: tensor.flatten().tolist())
    )


def run_cases(dtype=torch.float64):
    """Runs those that the command line names, or all."""
    results = {}
    for name in sys.argv[1:] or CASES:
        torch.set_default_dtype(dtype)
        torch.manual_seed(0)
        Counted.rows = 0
        values = CASES[name]()
        results[name] = {"values": values, "rows": Counted.rows}
    record(results)
