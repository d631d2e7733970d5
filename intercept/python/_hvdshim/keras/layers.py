"""Keras's layers: initial weights, batch norm, random seeds, and the state that a forward pass changes."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import keras
import numpy as np
from keras import ops

from _hvdshim import threads
from _hvdshim.keras import collectives
from _hvdshim.keras.collectives import ON_TORCH, bridge, is_divided, spec_of
from _hvdshim.native import c, ok
from _hvdshim.numpy_ops import arrays, variables
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain, ranks_own_data
from _hvdshim.step_state import job

# Variables that are not averaged: seeds are equal already, and an RNN's state belongs to its samples.
UNSHARED = ("seed_generator_state", "rnn_state")
SEED_STRIDE = 1000003  # small enough for 32 bits on a thousand ranks

_changed: list[dict[int, Any]] = []  # variables assigned during the outermost layer's call
_registered: weakref.WeakKeyDictionary[Any, set[bool]] = weakref.WeakKeyDictionary()
_tags: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_next_tag = itertools.count()


def register(layer: Any) -> None:
    """Gives all ranks rank 0's weights. Repeated when slicing begins, as whole batches were not compared."""
    done = _registered.setdefault(layer, set())
    if layer.built and plain.divided not in done:
        done.add(plain.divided)
        if state := layer.variables:
            with bridge.outside_graph():
                variables.make_equal(state)
            bridge.register(state)


def average(changed: list[Any]) -> None:
    def combine(*values: Any) -> list[Any]:
        pairs = zip(values, arrays.average(list(values)))
        return [arrays.from_rank_0(own) if own.dtype.kind in "biu" else mean for own, mean in pairs]

    values = [ops.convert_to_tensor(variable.value) for variable in changed]
    for variable, mean in zip(changed, bridge.call(combine, values, [spec_of(value) for value in values])):
        variable.assign(mean)


def call_outermost(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    trains = bridge.may_need_gradients() or (ON_TORCH and job.shards)
    if trains and job.shards and not threads.may_divide():
        return original(layer, *args, **kwargs)
    if ranks_own_data() and not ON_TORCH and not job.fitting:
        plain.set_divided(trains, switch_streams=False)
    if trains:
        register(layer)
    _changed.append({})
    try:
        outputs = original(layer, *args, **kwargs)
    finally:
        changed = _changed.pop()
    if trains and job.is_here():
        register(layer)
    if changed and is_divided():
        average(list(changed.values()))
    return outputs


def call_layer(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if _changed or job.in_backward or job.nested or not job.is_here():
        return original(layer, *args, **kwargs)
    inputs = keras.tree.flatten((args, kwargs))
    if not collectives.is_live() or any(isinstance(item, keras.KerasTensor) for item in inputs):
        with job.set_for_now(nested=True):  # Keras only builds the model, which one rank may do alone
            return original(layer, *args, **kwargs)
    with bridge.using(inputs):
        return call_outermost(original, layer, *args, **kwargs)


def assign(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    if _changed and variable.name not in UNSHARED and collectives.is_live():
        _changed[0][id(variable)] = variable
    return original(variable, *args, **kwargs)


def call_norm(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    outputs = original(layer, *args, **kwargs)
    for variable in layer.variables if _changed and c.policy.sync_norm and job.is_here() else ():
        _changed[0].pop(id(variable), None)
    return outputs


def moments(original: Any, layer: Any, inputs: Any, mask: Any) -> tuple[Any, Any]:
    mean, variance = original(layer, inputs, mask)
    if not (c.policy.sync_norm and is_divided()):
        return mean, variance
    tag = _tags[layer] if layer in _tags else _tags.setdefault(layer, next(_next_tag))

    def combine(own_mean: Any, own_variance: Any, values: Any) -> list[Any]:
        collectives.meet(tag)
        count = int(values) if mask is not None else int(values) // own_mean.size
        both = np.stack([own_mean, own_variance])
        total = ok(c.norm_moments(arrays.describe(both[:1]), arrays.describe(both[1:]), count))
        return [np.nan_to_num(both) if not total else both, arrays.has_weight() * count / (total or 1)]

    dtype = spec_of(mean)[0]
    values = ops.size(inputs) if mask is None else collectives.count_of(mask)
    both, weight = bridge.call(combine, [mean, variance, values], [(dtype, (2, *mean.shape)), (dtype, ())])
    # Around a fixed centre the whole batch's moments are plain sums of the ranks' parts.
    centre = both[0]
    offset = mean - centre
    own = ops.stack([mean, variance + offset * offset])
    whole = collectives.as_sum(ops.cast(own, dtype) * weight, both, tag)
    shift = whole[0] - centre
    return whole[0], whole[1] - shift * shift


def next_seed(original: Any, generator: Any, *args: Any, **kwargs: Any) -> Any:
    """Offsets the seed by the rank. The generator's state stays shared, and so is saved as in one process."""
    seed = original(generator, *args, **kwargs)
    return seed + (c.policy.rank + 1) * SEED_STRIDE if plain.draws_own() else seed


def install() -> None:
    replace(keras.Layer, "__call__", call_layer)
    replace(keras.src.backend.common.variables.Variable, "assign", assign)
    replace(keras.layers.BatchNormalization, "call", call_norm)
    replace(keras.layers.BatchNormalization, "_moments", moments)
    replace(keras.random.SeedGenerator, "next", next_seed)
