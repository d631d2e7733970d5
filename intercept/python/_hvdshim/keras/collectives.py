"""Collectives for a Keras step with plain batches, on either backend."""

from __future__ import annotations

import importlib
from typing import Any, Callable

import keras
import numpy as np
from keras import ops
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from _hvdshim.native import SLICE, c, refuse
from _hvdshim.numpy_ops import arrays
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job

ON_TORCH = keras.backend.backend() == "torch"
_BRIDGE = "keras.backend_torch" if ON_TORCH else "tensorflow.bridge"
bridge: Any = importlib.import_module(f"_hvdshim.{_BRIDGE}")


def is_live() -> bool:
    """Whether a step really runs, as opposed to Keras inferring shapes."""
    return bridge.is_live() and not in_symbolic_scope() and not in_stateless_scope()


def is_divided() -> bool:
    return plain.divided and is_live()


def is_own(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("keras.src.")


def spec_of(tensor: Any) -> tuple[Any, Any]:
    return keras.backend.standardize_dtype(tensor.dtype), tensor.shape


def rows_of(tensor: Any) -> Any:
    return ops.shape(tensor)[0] if len(tensor.shape) else 0


def count_of(mask: Any) -> Any:
    return ops.sum(ops.cast(mask, "int32"))


def meet(tag: int) -> None:
    if not arrays.are_alike(tag):
        refuse("the ranks have gone different ways: they are in different layers of the model")


def as_sum(own: Any, total: Any, tag: int) -> Any:
    """Returns `total`, the sum of every rank's `own`, with a backward pass that sums the ranks' gradients."""

    def allreduce(values: Any) -> list[Any]:
        meet(tag)
        return [arrays.allreduce(values)]

    def backward(gradient: Any) -> Any:
        return as_sum(gradient, bridge.call(allreduce, [gradient], [spec_of(gradient)])[0], tag)

    return bridge.redirect(own, total, backward)


def are_slices(fields: list[Any]) -> bool:
    """Whether the fields are slices of a batch, and not weights or validation data that every rank has."""
    batch, slicing = plain.batch, c.policy.partition == SLICE
    per_sample = [len(field) / (batch.count or 1) for field in fields] if slicing else []
    if not arrays.are_alike(per_sample, *(field.shape[1:] for field in fields)):
        return False
    return not slicing or not arrays.are_alike(*fields) or (job.fitting and set(per_sample) == {1})


def allgather(data: Any) -> Any:
    """Replaces the slices in a nest of tensors by the whole batch."""
    leaves = keras.tree.flatten(data)
    flat = [ops.convert_to_tensor(item) if isinstance(item, np.ndarray) else item for item in leaves]
    tensors = filter(ops.is_tensor, flat)
    dense = [item for item in tensors if len(item.shape) and not hasattr(item, "dense_shape")]
    masks = [get_keras_mask(item) for item in dense]
    fields = [*dense, *(mask for mask in masks if mask is not None)]
    if not fields or any(hasattr(item, "row_splits") for item in dense):
        return data

    def gather(*own: Any) -> list[Any]:
        if not are_slices(list(own)):
            return [*own, [-1] * len(own)]
        wholes, firsts = zip(*(arrays.gather(rows if arrays.has_weight() else rows[:0]) for rows in own))
        return [*wholes, firsts]

    specs = [(spec_of(field)[0], (None, *field.shape[1:])) for field in fields]
    *wholes, firsts = bridge.call(gather, fields, [*specs, ("int64", (len(fields),))])
    rest, replaced = iter(wholes[len(dense) :]), {}
    for index, (own, mask) in enumerate(zip(dense, masks)):
        whole = wholes[index]
        if keras.backend.is_float_dtype(own.dtype):
            whole = bridge.redirect(own, whole, own_part(own, firsts[index]))
        if mask is not None:
            set_keras_mask(whole, next(rest))
        replaced[id(own)] = whole
    return keras.tree.pack_sequence_as(data, [replaced.get(id(item), item) for item in flat])


def own_part(own: Any, first: Any) -> Callable[[Any], Any]:
    rows = rows_of(own)

    def scatter(gradient: Any, start: Any, count: Any) -> list[Any]:
        return [gradient if start < 0 else arrays.allreduce(gradient)[start : start + count]]

    return lambda gradient: bridge.call(scatter, [gradient, first, rows], [spec_of(own)])[0]
