"""tf.GradientTape with plain batches: weights the loss, and adds up the gradients for variables."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import tensorflow as tf

from _hvdshim import rank, tf_bridge, tf_gradients, variables
from _hvdshim.native import SLICE, c, ok, refuse, refuse_second_order
from _hvdshim.state import job, replace
from _hvdshim.tf_gradients import Backward

INNER_USERS = ("tensorflow.python.ops", "tensorflow.python.eager")  # custom gradients and Jacobians


def variable_of(source: Any) -> Any:
    """Keras keeps one of TensorFlow's inside each of its own."""
    variable = source if isinstance(source, tf.Variable) else getattr(source, "_value", None)
    return variable if isinstance(variable, tf.Variable) else None


def is_sliced() -> bool:
    return job.divided and c.policy.partition == SLICE


def adopt(sources: list[Any]) -> bool:
    """Returns whether the ranks' values differed."""
    new = [source for source in sources if variables.is_new(variable_of(source))]
    for source in new if is_sliced() else ():
        if isinstance(source, tf.Variable) and source.shape.rank:
            ok(c.check_trained(source.shape[0] or 0))
    with tf.init_scope():
        # One that was made in this trace has no value yet. Shared seeds will give it the same everywhere.
        ready = [variable for variable in map(variable_of, new) if variable.is_initialized()]
        return bool(ready) and variables.equalise(ready)


def seeds_for(targets: list[Any], given: list[Any], root: Any) -> list[Any]:
    seeds = []
    for target, seed in zip(targets, given):
        weight = tf.cast(root, target.dtype)
        seeds.append(
            tf.fill(tf.shape(target), weight) if seed is None else tf.cast(seed, target.dtype) * weight
        )
    return seeds


def parts_of(gradient: Any) -> list[Any]:
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return [] if gradient is None else [gradient]


def exchange_eagerly(backward: Backward, own: list[Any]) -> list[Any]:
    def as_arrays(parts: list[Any]) -> Any:
        values = tuple(np.asarray(part._numpy()) for part in parts)
        return values[0] if len(values) == 1 else values or None

    def as_gradient(total: Any, source: Any) -> Any:
        if isinstance(total, tuple):
            return tf.IndexedSlices(tf.constant(total[0]), tf.constant(total[1]), tf.constant(source.shape))
        return None if total is None else tf.constant(total)

    totals = backward.finish([as_arrays(parts_of(gradient)) for gradient in own])
    return list(map(as_gradient, totals, backward.sources))


def exchange_in_graph(backward: Backward, own: list[Any], root: Any) -> list[Any]:
    counts = [len(parts_of(gradient)) for gradient in own]

    def finish(weight: Any, *flat: Any) -> list[Any]:
        rest = iter(flat)
        totals = backward.finish(
            [(next(rest), next(rest)) if count == 2 else next(rest) if count else None for count in counts]
        )
        if [len(total) if isinstance(total, tuple) else int(total is not None) for total in totals] != counts:
            refuse("the ranks' graphs give gradients for different variables, which cannot be followed")
        pairs = (total if isinstance(total, tuple) else [total] for total in totals if total is not None)
        return [weight, *(part for pair in pairs for part in pair)]

    flat = [root]
    specs: list[Any] = [(root.dtype, ())]
    for gradient, source in zip(own, backward.sources):
        parts = parts_of(gradient)
        shapes = [(None, *source.shape[1:]), (None,)] if len(parts) == 2 else [source.shape]
        flat += parts
        specs += [(part.dtype, shape) for part, shape in zip(parts, shapes)]
    results = iter(tf_bridge.call(finish, flat, specs)[1:])
    return [
        tf.IndexedSlices(next(results), next(results), gradient.dense_shape)
        if count == 2
        else next(results)
        if count
        else None
        for gradient, count in zip(own, counts)
    ]


def keep_differentiable(own: Any, total: Any) -> Any:
    """Another tape is recording. Mostly it only has not been closed yet, and never comes this way."""
    sliced = is_sliced()

    def backward(gradient: Any) -> Any:
        return refuse_second_order() if sliced else gradient * stretch

    if own is None or total is None:
        return total
    stretch = c.policy.size if job.divided else 1
    if isinstance(total, tf.IndexedSlices):
        return total if job.divided else own
    return tf_bridge.redirect(tf.convert_to_tensor(own), total, backward)


def differentiate(original: Any, tape: Any, *args: Any, for_samples: bool = False, **kwargs: Any) -> Any:
    if not job.is_here():
        return original(tape, *args, **kwargs)
    with job.set_for_now(in_backward=True, for_samples=for_samples):
        return original(tape, *args, **kwargs)


def is_inner() -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("_hvdshim", "tensorflow.python.autograph")):
        frame = frame.f_back
    return job.in_backward or frame.f_globals.get("__name__", "").startswith(INNER_USERS)


def gradient(
    original: Any,
    tape: Any,
    target: Any,
    sources: Any,
    output_gradients: Any = None,
    unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
) -> Any:
    flat, targets = tf.nest.flatten(sources), tf.nest.flatten(target)
    places = [index for index, source in enumerate(flat) if variable_of(source) is not None]
    given_as_is = (target, sources, output_gradients, unconnected_gradients)
    if is_inner() or not all(map(tf.is_tensor, targets)) or not targets:
        return original(tape, *given_as_is)
    if places:
        rank.insist_on_main_thread()
    if not tf_bridge.is_live():
        return original(tape, *given_as_is)
    if not places:
        return differentiate(original, tape, *given_as_is, for_samples=True)
    trained = [flat[index] for index in places]
    given = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
    backward = Backward(
        list(map(variable_of, trained)),
        all(seed is None or tf.convert_to_tensor(seed).shape.num_elements() == 1 for seed in given),
        adopt(trained) and tf.executing_eagerly(),
    )
    (root,) = tf_bridge.call(backward.begin, [tf.reduce_sum(tf.math.real(targets[0]))], [(tf.float64, ())])
    seeds = tf.nest.pack_sequence_as(target, seeds_for(targets, given, root))
    found = tf.nest.flatten(differentiate(original, tape, target, sources, seeds, unconnected_gradients))
    own = [found[index] for index in places]
    totals = (
        exchange_eagerly(backward, own) if tf.executing_eagerly() else exchange_in_graph(backward, own, root)
    )
    if tf_bridge.may_need_gradients():
        totals = list(map(keep_differentiable, own, totals))
    for index, total in zip(places, totals):
        found[index] = total
    return tf.nest.pack_sequence_as(sources, found)


def jacobian(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        is_sliced()
        and tf_bridge.is_live()
        and any(variable_of(s) is not None for s in tf.nest.flatten(sources))
    ):
        refuse_second_order()
    return original(tape, target, sources, *args, **kwargs)


def install() -> None:
    replace(tf.GradientTape, "gradient", gradient)
    replace(tf.GradientTape, "jacobian", jacobian)
    rank.weight_digests.append(lambda: variables.digest(tf_gradients.recent))
