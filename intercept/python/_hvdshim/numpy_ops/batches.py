"""Batches from Keras and tf.data: nested tensors whose first dimension counts the samples.

`tree` is the framework's own library for nests: keras.tree or tf.nest.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from _hvdshim.native import Batch, all_agree, note_not_sharded, warn_once
from _hvdshim.numpy_ops import arrays


def is_tensor(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype") and not hasattr(value, "iloc")


def is_inert(value: Any) -> bool:
    """Whether a leaf has no samples. Keras wraps None in a tf.data Optional."""
    return value is None or isinstance(value, (int, float, str, bytes)) or hasattr(value, "has_value")


def leaves(tree: Any, data: Any) -> list[Any]:
    return [leaf for leaf in tree.flatten(data) if not is_inert(leaf)]


def size_of(tree: Any, data: Any) -> int:
    """The number of samples, or 0 for a batch that cannot be cut."""
    fields = leaves(tree, data)
    odd = [field for field in fields if not is_tensor(field) or hasattr(field, "tocsr")]
    sizes = {field.shape[0] for field in fields if not odd and len(field.shape)}
    if len(sizes) == 1:
        return int(sizes.pop() or 0)
    why = f"holds a {type(odd[0]).__name__}" if odd else f"has first dimensions of {sorted(sizes)}"
    note_not_sharded(f"a batch {why}, so it cannot be cut; set partition = alternate in [data]")
    return 0


def cut(tree: Any, data: Any, batch: Batch) -> Any:
    tf, first, end = sys.modules.get("tensorflow"), batch.first, batch.first + batch.count

    def cut_field(field: Any) -> Any:
        if is_inert(field) or not len(field.shape):
            return field
        if tf and isinstance(field, tf.Tensor):  # several times as fast as slicing with brackets
            return tf.raw_ops.StridedSlice(input=field, begin=[first], end=[end], strides=[1])
        if tf and isinstance(field, tf.SparseTensor):
            rest = field.shape[1:]
            return tf.sparse.slice(field, [first] + [0] * len(rest), [batch.count, *rest])
        if getattr(field, "is_sparse", False):
            return field.narrow_copy(0, first, batch.count)
        return field[first:end]

    return tree.map_structure(cut_field, data)


def contents(field: Any) -> list[Any]:
    tf, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if tf and tf.is_tensor(field):
        parts = [field] if isinstance(field, tf.Tensor) else tf.nest.flatten(field, expand_composites=True)
        return [part._numpy() for part in parts]  # no copy
    if torch and isinstance(field, torch.Tensor):
        flat = field.detach().to_dense().reshape(-1).contiguous()
        return [np.array(field.shape), flat.view(torch.uint8).numpy()]
    return [field.toarray() if hasattr(field, "toarray") else field]


def digest(fields: list[Any]) -> int:
    return arrays.digest(part for field in fields for part in contents(field))


def make_equal(tree: Any, data: Any) -> Any:
    """Takes rank 0's batch if the ranks' batches differ, as when loading threads share a random generator."""
    own = leaves(tree, data)
    if all_agree(digest(own)):
        return data
    warn_once(
        "the ranks have loaded different batches, as a parallel pipeline with random draws does, so all use "
        "rank 0's. If the program divides its data by itself, set partition = off in [data]"
    )
    theirs = dict(zip(map(id, own), arrays.from_rank_0(own)))
    return tree.map_structure(lambda leaf: theirs.get(id(leaf), leaf), data)
