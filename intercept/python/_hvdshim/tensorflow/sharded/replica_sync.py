"""Rank 0 is the one process. The ranks take its copy of whatever they are about to divide."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.ops import resource_variable_ops

from _hvdshim import arrays, clock, nests, sites, tf_bridge
from _hvdshim.native import SLICE, c, ok, refuse
from _hvdshim.state import job, replace

has_met = False


def meet() -> None:
    global has_met
    if not has_met:
        ok(c.replica_join())
        if c.policy.partition != SLICE or c.policy.adasum:
            refuse(
                "the ranks' settings differ in partition in [data], or in op in [optimizer]; give all the "
                "same"
            )
    has_met = True


def may_divide() -> bool:
    """After a signal the ranks are at different points, and each evaluates alone."""
    return job.is_here() and not job.nested and not c.shards_are_interrupted()


def has_data(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and tensor.dtype not in (tf.resource, tf.variant)


def of_rank_0(values: Sequence[Any]) -> Sequence[Any]:
    """For arrays. They are the same on all ranks, unless threads have drawn from one generator."""
    return values if arrays.are_alike(*values) else arrays.from_rank_0(list(values))


def equalise(tensors: Sequence[Any]) -> list[Any]:
    own = {at: tensor._numpy() for at, tensor in enumerate(tensors) if has_data(tensor)}
    agreed = dict(zip(own, of_rank_0(list(own.values()))))
    return [
        tensor if agreed.get(at) is own.get(at) else tf.constant(agreed[at], tensor.dtype)
        for at, tensor in enumerate(tensors)
    ]


def equalise_in_graph(tensors: list[Any], site: int) -> list[Any]:
    def exchange(*values: Any) -> Sequence[Any]:
        c.site_enter(site)
        return of_rank_0(values)

    own = list(filter(has_data, tensors))
    agreed = iter(tf_bridge.call(exchange, own, [(each.dtype, each.shape) for each in own]) if own else ())
    return [next(agreed) if has_data(tensor) else tensor for tensor in tensors]


def equalise_variables(arguments: Sequence[Any]) -> None:
    """Those among the arguments of a function."""
    handles, own = [], []
    for handle in arguments:
        is_resource = isinstance(handle, tf.Tensor) and handle.dtype == tf.resource
        held = resource_variable_ops.get_eager_safe_handle_data(handle) if is_resource else None
        if held is not None and len(held.shape_and_type) == 1:
            with contextlib.suppress(
                tf.errors.OpError
            ):  # it is another kind of resource, or has no value yet
                own.append(tf.raw_ops.ReadVariableOp(resource=handle, dtype=held.shape_and_type[0].dtype))
                handles.append(handle)
    for handle, before, after in zip(handles, own, equalise(own)):
        if after is not before:
            tf.raw_ops.AssignVariableOp(resource=handle, value=after)


def next_batch(original: Any, iterator: Any) -> Any:
    """A program may decide by its batch, or by a loss that it computes from it."""
    data = original(iterator)
    if has_met and may_divide() and not job.fitting and tf.executing_eagerly():
        fields = [field for field in tf.nest.flatten(data, expand_composites=True) if has_data(field)]
        if ok(c.readings_differ(nests.digest(fields), 1, sites.site())):
            flat = equalise(tf.nest.flatten(data, expand_composites=True))
            return tf.nest.pack_sequence_as(data, flat, expand_composites=True)
    return data


def has_met_for_the_clock(is_own_code: bool) -> bool:
    """A program may compare a later time with one from before its first batch."""
    if is_own_code:
        meet()
    return has_met


def install() -> None:
    clock.have_met = clock.have_met or has_met_for_the_clock
    replace(iterator_ops.OwnedIterator, "_next_internal", next_batch)
