"""Scripts that match one process to their own precision."""

import itertools
import os

import torch
import torch.nn.functional as F
from common import WIDE, Counted, case, cross_entropy, loader, mlp, run_cases, train
from exact_models import convolutions, images
from torch import nn, optim


def mixed_precision(dtype, **scaling):
    scaler = torch.amp.GradScaler("cpu", **scaling)
    model, batches = convolutions().to(memory_format=torch.channels_last), images()
    optimizer = optim.SGD(model.parameters(), 0.01)
    for x, y in itertools.chain(batches, batches):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = cross_entropy(model, x, y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    return {**model.state_dict(), "scale": torch.tensor(scaler.get_scale())}


@case
def autocast_off():
    return mixed_precision(None, enabled=False)


@case
def autocast_bf16():
    return mixed_precision(torch.bfloat16, enabled=False)


@case
def autocast_fp16():
    results = mixed_precision(torch.float16, init_scale=2.0**22)
    assert results["scale"] < 2**21  # it has skipped steps
    return results


@case
def bf16_weights():
    model = mlp(nn.Linear(256, 256), width=256).bfloat16()
    return train(
        model,
        optim.SGD(model.parameters(), 0.02),
        loss_of=lambda model, x, y: cross_entropy(model, x.bfloat16(), y),
    )


def counting(loss_of):
    """Counted would have the model compiled anew for each step."""
    return lambda model, x, y: loss_of(model, Counted()(x), y)


@case
def compiled_model():
    model = mlp(nn.BatchNorm1d(WIDE), nn.Linear(WIDE, WIDE), width=WIDE)[1:]
    train(torch.compile(model, fullgraph=True, backend="aot_eager"), loss_of=counting(cross_entropy))
    return model.state_dict()


@case
def compiled_to_machine_code():
    model = mlp(nn.Linear(WIDE, WIDE), width=WIDE)[1:]
    compiled = torch.compile(
        model, disable="HVDSHIM_RANK" not in os.environ
    )  # one process is quicker without
    train(compiled, loss_of=counting(cross_entropy))
    return model.state_dict()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.norm(self.first(x).sin()).tanh())


@case
def compiled_step():
    model, graphs = Scaled(), []
    optimizer = optim.Adam(model.parameters(), 0.01, eps=1e-4)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y.masked_fill(x[:, 0] > 0.5, -100), reduction="sum") / len(x)
        loss.backward()
        optimizer.step()

    for x, y in itertools.chain(*[loader()] * 2):
        step(Counted()(x), y)
    assert any("tanh" in graph.code for graph in graphs)
    return model.state_dict()


@case
def scripted():
    class Scored(nn.Module):
        def forward(self, x, y):
            return F.mse_loss(x, y)

    model = mlp()[1:]
    results = train(torch.jit.script(model), loss_of=counting(cross_entropy))
    assert torch.jit.script(nn.BatchNorm1d(3)).eval()(torch.ones(2, 3)).shape == (2, 3)
    assert torch.jit.script(Scored())(torch.ones(2), torch.zeros(2)) == 1
    return results


if __name__ == "__main__":
    run_cases(torch.float32)
