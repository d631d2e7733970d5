"""Batches that Keras and tf.data deliver: nested tensors, all of which count their samples first."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np

from _hvdshim import arrays
from _hvdshim.native import Batch, c, ok
from _hvdshim.state import warn_once


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "iloc")


def is_inert(value: Any) -> bool:
    """Keras wraps None in one of tf.data's optionals."""
    return value is None or isinstance(value, (int, float, str, bytes)) or hasattr(value, "has_value")


def leaves(data: Any) -> list[Any]:
    if isinstance(data, (tuple, list, Mapping)):
        return [
            leaf for item in (data.values() if isinstance(data, Mapping) else data) for leaf in leaves(item)
        ]
    return [] if is_inert(data) else [data]


def mapped(function: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, Mapping):
        result: Any = copy.copy(data)
        result.update({key: mapped(function, value) for key, value in data.items()})
        return result
    if isinstance(data, (tuple, list)):
        items = [mapped(function, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data if is_inert(data) else function(data)


def size_of(data: Any) -> int:
    """0 for a batch that cannot be cut."""
    fields = leaves(data)
    odd = [field for field in fields if not is_tensor(field) or hasattr(field, "tocsr")]
    sizes = {field.shape[0] for field in fields if not odd and len(field.shape)}
    if len(sizes) == 1:
        return int(sizes.pop() or 0)
    why = f"holds a {type(odd[0]).__name__}" if odd else f"has first dimensions of {sorted(sizes)}"
    c.feed_obstacle(f"a batch {why}, so it cannot be cut; set partition = alternate in [data]".encode())
    return 0


def cut(data: Any, batch: Batch) -> Any:
    tf, first, end = sys.modules.get("tensorflow"), batch.first, batch.first + batch.count

    def cut_field(field: Any) -> Any:
        if not len(field.shape):
            return field
        if tf and isinstance(field, tf.Tensor):  # several times as fast as the brackets
            return tf.raw_ops.StridedSlice(input=field, begin=[first], end=[end], strides=[1])
        if tf and isinstance(field, tf.SparseTensor):
            return tf.sparse.slice(
                field, [first] + [0] * (len(field.shape) - 1), [batch.count, *field.shape[1:]]
            )
        if getattr(field, "is_sparse", False):
            return field.narrow_copy(0, first, batch.count)
        return field[first:end]

    return mapped(cut_field, data)


def contents(field: Any) -> list[Any]:
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if tf and tf.is_tensor(field):
        parts = [field] if isinstance(field, tf.Tensor) else tf.nest.flatten(field, expand_composites=True)
        return [part._numpy() for part in parts]  # no copy
    if torch and isinstance(field, torch.Tensor):
        return [
            np.array(field.shape),
            field.detach().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy(),
        ]
    return [field.toarray() if hasattr(field, "toarray") else field]


def digest(data: Any) -> int:
    return arrays.digest(part for field in leaves(data) for part in contents(field))


def equalise(data: Any) -> Any:
    """Threads that share a random generator give each rank other batches. Rank 0's is as good as any."""
    if ok(c.replica_agree(digest(data))):
        return data
    warn_once(
        "the ranks have loaded different batches, as a parallel pipeline with random draws does, so all use "
        "rank 0's. If the program divides its data by itself, set partition = off in [data]"
    )
    theirs = iter(arrays.from_rank_0(leaves(data)))
    return mapped(lambda _: next(theirs), data)
