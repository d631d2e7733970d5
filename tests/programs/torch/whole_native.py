"""Cases for whole.py: modules that are replayed, and those that must not be."""

import copy
import gc
import itertools
import math
import pickle
import random
import sys
import types
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from common import RANK, case
from torch import nn
from whole_common import Layer, fit, loader, mlp, say, with_layer

SETTINGS = types.SimpleNamespace(scale=1.0)
FACTOR = 1.0


def centred(x):
    return x - x.mean(0)


@case
def replayed_on_one_rank():
    """Nothing is recorded under a profiler. The operands that the ranks compare must still be the same."""
    layer = Layer(lambda self, x: self.norm(x * 0.5 + self.shift.exp()) / 3, shift=torch.randn(9))
    layer.norm = nn.BatchNorm1d(9)
    sys.setprofile((lambda *_: None) if RANK else None)
    try:
        return fit(mlp(layer))
    finally:
        sys.setprofile(None)


@case
def uninitialised_memory_that_is_not_read():
    def attend(_, x):
        unread = torch.full((len(x), 9, 9), float(RANK))
        mixed = torch.baddbmm(unread, x[:, :, None], x[:, None], beta=0).mean(2)
        return unread[:, 0].clone().copy_(mixed.to(unread))

    return fit(with_layer(attend))


@case
def native_with_the_batch_size():
    gate = nn.Parameter(torch.zeros(1))
    return fit(
        with_layer(
            lambda layer, x: (
                x / x.shape[0] + layer.gate * x / math.sqrt(len(x)) + torch.arange(len(x))[:, None] / 9
            ),
            gate=gate,
        )
    )


@case
def native_with_a_branch_on_the_size():
    return fit(with_layer(lambda _, x: x * 2 if len(x) > 8 else x))


@case
def native_with_collectives():
    def normalise(layer, x):
        layer.seen.mul_(0.9).add_(0.1 * x.mean(0).detach())
        return centred(x) / (x.var(0, unbiased=False) + 1e-3).sqrt() + x.flip(0)

    model = with_layer(normalise)
    model[1].register_buffer("seen", torch.zeros(9))
    return fit(model)


@case
def native_until_an_attribute_changes():
    model = with_layer(lambda layer, x: centred(x) if layer.on else x, on=False)
    return fit(model, epochs=4, between=lambda: setattr(model[1], "on", not model[1].on))


@case
def native_until_a_closure_changes():
    options, scale = {"on": False}, 1.0

    def change():
        nonlocal scale
        options["on"], scale = not options["on"] if scale > 1 else False, scale + (scale < 2)

    return fit(
        with_layer(lambda _, x: scale * (centred(x) if options["on"] else x)), epochs=4, between=change
    )


@case
def native_until_a_global_changes():
    changes = iter([lambda: globals().update(FACTOR=0.5), lambda: setattr(SETTINGS, "scale", 3.0), dict])
    return fit(with_layer(lambda _, x: x * FACTOR * SETTINGS.scale), between=lambda: next(changes)())


@case
def native_until_a_class_or_a_computed_name_changes():
    class Scaled(nn.Module):
        shift = 0.0

        def forward(self, x):
            return x * getattr(self, f"scale{1}") + self.shift

    model = mlp(Scaled())
    model[1].scale1 = 1.0
    changes = iter([lambda: setattr(Scaled, "shift", 0.3), lambda: setattr(model[1], "scale1", 2.0), dict])
    return fit(model, between=lambda: next(changes)())


@case
def native_until_a_layer_or_a_hook_is_added():
    model, kept = mlp(), []
    changes = iter(
        [
            lambda: model.append(nn.Softsign()),
            lambda: model[0].register_forward_hook(lambda layer, given, out: kept.append(out)),
            dict,
        ]
    )

    def loss_of(x, y):
        return F.cross_entropy(model(x), y) + (kept.pop().mean(0).square().sum() if kept else 0)

    return fit(model, loss_of, between=lambda: next(changes)())


@case
def native_with_views_for_results():
    class Halves(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(6, 6)

        def forward(self, x):
            out = self.linear(x)
            return {"all": out, "halves": (out[:, :3], out[:, 3:]), "input": x.flatten(), "name": "halves"}

    model = Halves()

    def loss_of(x, y):
        out = model(x)
        out["all"][0].mul_(2)
        loss = F.cross_entropy(out["halves"][0] + out["halves"][1], y)
        say(x[1], out["input"], out["name"])
        return loss

    return fit(model, loss_of)


@case
def native_and_then_dropped():
    model = mlp()
    model.trainer = types.SimpleNamespace(model=model)
    weight = weakref.ref(fit(model)[0].weight)
    model = fit(mlp())
    say(str(b"hvdshim" in pickle.dumps(model)))
    gc.collect()
    say(str(weight()))
    return model


@case
def native_when_compiled():
    model, graphs = mlp(nn.BatchNorm1d(9)), []
    compiled = torch.compile(
        model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    fit(compiled, batches=loader(drop_last=True))
    say(len(graphs) > 0)
    return compiled


@case
def native_in_a_compiled_function():
    model = mlp()
    return fit(model, torch.compile(lambda x, y: F.cross_entropy(model(x), y), backend="aot_eager"))


@case
def never_with_a_branch_on_values():
    return fit(with_layer(lambda _, x: x * 2 if x[:, 0].sum() > 0 else x))


@case
def never_with_a_shape_from_values():
    def scale(layer, x):
        return x / (1 + len(layer.weights[layer.weights > 0.5]))

    model = with_layer(scale, weights=torch.rand(9))
    return fit(model, between=lambda: model[1].weights.uniform_())


@case
def never_with_indices_from_values():
    model = with_layer(lambda _, x: x / (1 + len(torch.where(x[:, 0].flip(0) > 0)[0])))
    with torch.inference_mode():
        say(*(model(x) for x, _ in loader(size=3)))
    cuts = torch.tensor([1])
    other = with_layer(lambda _, x: x * torch.tensor_split(x, cuts, 1)[0].shape[1])
    return fit(other, between=lambda: cuts.add_(1))


@case
def native_in_a_copy_of_a_compiled_model():
    model = torch.compile(mlp(), backend="eager")
    return nn.ModuleList([fit(copy.deepcopy(model)), model])


@case
def never_with_draws_in_python():
    return fit(
        mlp(
            Layer(lambda _, x: centred(x) if random.random() < 0.5 else x),
            Layer(lambda _, x: x * np.random.rand()),
        )
    )


@case
def never_with_state_from_the_last_batch():
    def remember(layer, x):
        x = x + layer.last
        layer.last = x.detach() / 2
        return x

    return fit(with_layer(remember, last=0), batches=loader(drop_last=True))


@case
def never_with_counters():
    calls, counter, array = [], itertools.count(), np.ones(1)

    def count(layer, x):
        layer.calls += 1
        return centred(x) if layer.calls > 5 else x

    layers = [
        Layer(count, calls=0),
        Layer(lambda _, x: calls.append(1) or x),
        Layer(lambda _, x: x * (1 + next(counter) / 9)),
        Layer(lambda _, x: x * float(array[0])),
    ]
    model = fit(mlp(*layers), between=lambda: np.multiply(array, 0.5, out=array))
    say(len(calls))
    return model
