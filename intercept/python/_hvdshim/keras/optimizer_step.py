"""Keras's optimizers: their state, the learning rate's factor, and Adasum."""

from __future__ import annotations

import functools
from typing import Any

import keras
import numpy as np
from keras import ops

from _hvdshim import arrays, keras_ranks, rank, variables
from _hvdshim.keras_ranks import ON_TORCH, bridge, spec_of
from _hvdshim.native import c, ok, refuse
from _hvdshim.state import job, replace

_applying: list[Any] = []  # the factor for the learning rate; one optimizer may call another
_trained: list[Any] = []


@functools.lru_cache(None)
def scales_rate() -> bool:
    return bool(c.step_optimizer(0, 2**62) != 1)


def equalise(optimizer: Any, trained: list[Any]) -> None:
    """Rank 0 alone may have found a checkpoint, and built its optimizer from that."""
    settings = [value for value in vars(optimizer).values() if type(value) is float]
    if not arrays.are_alike(settings):
        refuse(
            "the ranks' optimizers have different hyperparameters; the program must build the same on each"
        )
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(trained)
        optimizer.built = True
    variables.equalise(optimizer.variables, "optimizers")


def adasum(trained: list[Any], before: list[Any]) -> None:
    def combine(*values: Any) -> list[Any]:
        results = []
        for old, new in zip(values, values[len(trained) :]):
            change = np.array(new - old, np.float64 if old.dtype == np.float64 else np.float32)
            ok(c.adasum(arrays.describe(change)))
            results.append(old + change)
        return results

    after = [ops.convert_to_tensor(variable) for variable in trained]
    for variable, value in zip(trained, bridge.call(combine, [*before, *after], list(map(spec_of, before)))):
        variable.assign(value)


def apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    rank.insist_on_main_thread()
    if (
        _applying
        or not keras_ranks.is_live()
        or not len(grads)
        or not (optimizer.built or trainable_variables)
    ):
        return original(optimizer, grads, trainable_variables)
    given = None if trainable_variables is None else list(trainable_variables)
    _trained[:] = trained = given or optimizer._trainable_variables
    if variables.is_new(optimizer):
        with bridge.outside_graph():
            equalise(optimizer, trained)
    factor = None
    if scales_rate():
        (factor,) = bridge.call(
            lambda step: [c.step_optimizer(0, int(step))], [optimizer.iterations], [("float64", ())]
        )
    before = [ops.copy(variable) for variable in trained] if c.policy.adasum else []
    _applying.append(factor)
    try:
        with job.set_for_now(divided=False):  # noise for the weights is the shared one
            result = original(optimizer, grads, given)
    finally:
        _applying.clear()
    if before:
        adasum(trained, before)
    return result


def apply_on_torch(original: Any, *args: Any, **kwargs: Any) -> Any:
    from _hvdshim import backward, model
    from _hvdshim.randomness import streams

    if job.is_here():
        backward.flush()
        job.progress += 1
        model.note_step()
    with streams.shared_torch():
        return apply(original, *args, **kwargs)


def learning_rate(original: Any, optimizer: Any) -> Any:
    """Only for the step, so that callbacks and checkpoints keep the program's own rate."""
    rate = original(optimizer)
    if not _applying or _applying[0] is None or not job.is_here():
        return rate
    rate = ops.convert_to_tensor(rate)
    return rate * ops.cast(_applying[0], rate.dtype)


def install() -> None:
    base = keras.src.optimizers.base_optimizer.BaseOptimizer
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in dict.fromkeys(kinds):
        if "apply" in vars(kind):
            replace(kind, "apply", apply_on_torch if ON_TORCH else apply)
    replace(base, "_get_current_learning_rate", learning_rate)
    rank.weight_digests.append(lambda: variables.digest(_trained))
