"""tf.GradientTape with plain batches: weights the loss, and adds up the gradients for variables."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from _hvdshim import rank_lifecycle, threads
from _hvdshim.native import RESEED, Input, Pass, c, ok, ref, refuse, refuse_second_order
from _hvdshim.numpy_ops import arrays, variables
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain, ranks_own_data
from _hvdshim.randomness import streams
from _hvdshim.step_state import job
from _hvdshim.tensorflow import bridge, reducer
from _hvdshim.tensorflow.plain.data import loop
from _hvdshim.tensorflow.tape_helpers import differentiate, is_inner, register, variable_of


class Backward:
    """One call of `GradientTape.gradient`. In a graph it runs many times."""

    def __init__(self, sources: list[Any], from_scalar: bool, stale: bool) -> None:
        self.sources, self.from_scalar = sources, from_scalar
        self.stale = stale  # only rank 0 had the right weights in the forward pass
        self.traced_whole = not plain.divided
        self.shapes = arrays.digest([variables.shapes_of(sources)])
        self.is_eager = tf.executing_eagerly()
        self.plan = Pass()

    def begin(self, loss: Any) -> list[float]:
        if self.traced_whole and plain.divided and not ranks_own_data():
            refuse(
                "a step that was traced for whole batches runs on a slice, which cannot be followed; call "
                "the tf.function itself, not one of its concrete functions"
            )
        ok(c.distribute_join())
        if not job.fitting:
            described = Input(True, plain.batch.count, digest=arrays.digest([loss]))
            ok(c.step_forward(ref(plain.batch), ref(described)))
        if self.is_eager:
            reducer.look_at_weights()
        self.plan = Pass(
            0, self.shapes, reducer.take_weights(), from_scalar=self.from_scalar, loss=float(loss)
        )
        ok(c.step_derive(ref(self.plan)))
        return [self.plan.root]

    def factor(self) -> float:
        plan = self.plan
        if plan.divided and not (self.stale and ranks_own_data()):
            return float(plan.before_sum)
        # For a whole batch, take rank 0's gradient alone. It is exactly one process's, even if sparse.
        return 0.0 if c.policy.rank else float(plan.before_sum / plan.share)

    def finish(self, gradients: list[Any]) -> list[Any]:
        totals = gradients
        if not c.policy.adasum:
            totals = reducer.allreduce(self.sources, gradients, self.factor(), self.plan.after_sum)
        loop.note_pass()
        ok(c.step_backward_end(ref(self.plan)))
        reducer.recent[:] = [source for source, total in zip(self.sources, totals) if total]
        self.stale = False
        plain.divided_passes += self.plan.divided
        if c.policy.partition == RESEED:
            streams.enter_own()
        return totals


def weighted_seed(target: Any, seed: Any, root: Any) -> Any:
    weight = tf.cast(root, target.dtype)
    return tf.fill(tf.shape(target), weight) if seed is None else tf.cast(seed, target.dtype) * weight


def parts_of(gradient: Any) -> list[Any]:
    """A gradient in the form that reducer.py takes."""
    if isinstance(gradient, tf.IndexedSlices):
        return [gradient.values, gradient.indices]
    return [] if gradient is None else [gradient]


def exchange_eagerly(backward: Backward, own: list[Any]) -> list[Any]:
    def as_gradient(total: list[Any], source: Any) -> Any:
        if len(total) == 2:
            return tf.IndexedSlices(*map(tf.constant, total), tf.constant(source.shape))
        return tf.constant(total[0]) if total else None

    totals = backward.finish([[np.asarray(part._numpy()) for part in parts_of(each)] for each in own])
    return list(map(as_gradient, totals, backward.sources))


def exchange_in_graph(backward: Backward, own: list[Any], root: Any) -> list[Any]:
    counts = [len(parts_of(gradient)) for gradient in own]

    def finish(weight: Any, *flat: Any) -> list[Any]:
        rest = iter(flat)
        totals = backward.finish([list(itertools.islice(rest, count)) for count in counts])
        if list(map(len, totals)) != counts:
            refuse("the ranks' graphs give gradients for different variables, which cannot be followed")
        return [weight, *itertools.chain.from_iterable(totals)]

    flat = [root]
    specs: list[Any] = [(root.dtype, ())]
    for gradient, source in zip(own, backward.sources):
        parts = parts_of(gradient)
        shapes = [(None, *source.shape[1:]), (None,)] if len(parts) == 2 else [source.shape]
        flat += parts
        specs += [(part.dtype, shape) for part, shape in zip(parts, shapes)]
    results = iter(bridge.call(finish, flat, specs)[1:])

    def total_for(gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(next(results), next(results), gradient.dense_shape)
        return None if gradient is None else next(results)

    return list(map(total_for, own))


def keep_differentiable(own: Any, total: Any) -> Any:
    """Keeps the sum differentiable for an outer tape. Usually that tape is merely still open, and unused."""
    sliced = plain.is_sliced()

    def backward(gradient: Any) -> Any:
        return refuse_second_order() if sliced else gradient * stretch

    if own is None or total is None:
        return total
    stretch = c.policy.size if plain.divided else 1
    if isinstance(total, tf.IndexedSlices):
        return total if plain.divided else own
    return bridge.redirect(tf.convert_to_tensor(own), total, backward)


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
        threads.is_followed()  # with plain batches, this stops the job instead of returning False
    if not bridge.is_live():
        return original(tape, *given_as_is)
    if not places:
        return differentiate(original, tape, *given_as_is)
    trained = [flat[index] for index in places]
    given = [None] * len(targets) if output_gradients is None else tf.nest.flatten(output_gradients)
    backward = Backward(
        list(map(variable_of, trained)),
        all(seed is None or tf.convert_to_tensor(seed).shape.num_elements() == 1 for seed in given),
        register(trained) and tf.executing_eagerly(),
    )
    (root,) = bridge.call(backward.begin, [tf.reduce_sum(tf.math.real(targets[0]))], [(tf.float64, ())])
    seeds = tf.nest.pack_sequence_as(target, [weighted_seed(*pair, root) for pair in zip(targets, given)])
    found = tf.nest.flatten(differentiate(original, tape, target, sources, seeds, unconnected_gradients))
    own = [found[index] for index in places]
    totals = exchange_eagerly(backward, own) if backward.is_eager else exchange_in_graph(backward, own, root)
    if bridge.may_need_gradients():
        totals = list(map(keep_differentiable, own, totals))
    for index, total in zip(places, totals):
        found[index] = total
    return tf.nest.pack_sequence_as(sources, found)


def jacobian(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    trains = any(variable_of(source) is not None for source in tf.nest.flatten(sources))
    if trains and plain.is_sliced() and bridge.is_live():
        refuse_second_order()
    return original(tape, target, sources, *args, **kwargs)


def install() -> None:
    replace(tf.GradientTape, "gradient", gradient)
    replace(tf.GradientTape, "jacobian", jacobian)
    rank_lifecycle.weight_digests.append(lambda: variables.digest(reducer.recent))
