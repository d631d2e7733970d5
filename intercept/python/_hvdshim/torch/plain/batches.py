"""Cuts a collated batch into this rank's slice, and marks its tensors so that they are recognised later."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from _hvdshim.native import Batch
from _hvdshim.torch.tensors import tensors_in
from _hvdshim.weak_tables import forgetting

ASK_FOR_INDICES = "if the collate function treats each sample on its own, set slice_by = indices in [data]"
BATCH_FIRST = ("input_ids", "attention_mask", "token_type_ids", "labels")  # Hugging Face's names

_marks: dict[int, tuple[weakref.ref[Tensor], Batch]] = {}


def mark(data: Any, batch: Batch) -> None:
    for tensor in tensors_in(data):
        _marks[id(tensor)] = (forgetting(_marks, tensor), batch)


def recognise(tensors: Iterable[Tensor]) -> Batch | None:
    for tensor in tensors:
        found = _marks.get(id(tensor)) or _marks.get(id(tensor._base))
        if found:
            return found[1]
    return None


class Uncuttable(Exception):
    pass


class Undecided(Uncuttable):
    """This batch cannot be cut, but a later one may show how."""


class Cutter:
    """Cuts the batches of one loader. It remembers which dimension of each field counts the samples."""

    def __init__(self, given_dim: int, stacked: bool, streamed: bool) -> None:
        self.given_dim = given_dim
        self.stacked = stacked  # collated by PyTorch's default_collate
        self.streamed = streamed  # from an IterableDataset, so a batch's size is only presumed
        self.square: set[tuple[Any, ...]] = set()
        self.dims: dict[tuple[Any, ...], int] = {}

    def size_of(self, data: Any) -> int:
        """The batch's size, for a loader that leaves batching to its data set."""
        first = next(tensors_in(data), None)
        if first is None or not 0 <= self.given_dim < first.dim():
            raise Undecided(
                "the data set makes its own batches; set batch_dim in [data] to the dimension that counts"
                " their samples"
            )
        return int(first.shape[self.given_dim])

    def cut(self, data: Any, batch: Batch, path: tuple[Any, ...] = ()) -> Any:
        if hasattr(data, "shape") and hasattr(data, "dtype") and len(data.shape):
            return self.cut_array(data, batch, path)
        if isinstance(data, Mapping):
            fields = {key: self.cut(value, batch, (*path, key)) for key, value in data.items()}
            result = copy.copy(data)
            result.update(fields)  # type: ignore[attr-defined]
            return result
        if isinstance(data, (list, tuple)):
            return self.cut_sequence(data, batch, path)
        if data is None or isinstance(data, (int, float, str, bytes)) or getattr(data, "shape", None) == ():
            return data
        raise Uncuttable(f"a batch holds a {type(data).__name__}, which cannot be cut; {ASK_FOR_INDICES}")

    def cut_sequence(self, data: Any, batch: Batch, path: tuple[Any, ...]) -> Any:
        is_named = hasattr(data, "_fields")
        if len(data) == batch.size and not is_named and not self.holds_fields(data, batch, path):
            return data[batch.first : batch.first + batch.count]
        if path and data and not self.stacked and next(tensors_in(data), None) is None:
            raise Uncuttable(f"a batch of {batch.size} holds a list of {len(data)} values; {ASK_FOR_INDICES}")
        fields = [self.cut(item, batch, (*path, index)) for index, item in enumerate(data)]
        return type(data)(*fields) if is_named else type(data)(fields)

    def holds_fields(self, data: Any, batch: Batch, path: tuple[Any, ...]) -> bool:
        """Whether a sequence as long as the batch is a list of fields, and not one item for each sample."""
        if self.stacked:
            return not isinstance(data[0], (str, bytes))
        sizes = (
            item.shape[:2] if hasattr(item, "shape") else (len(item),) if hasattr(item, "__len__") else ()
            for item in data
        )
        return not path and all(batch.size in size for size in sizes)

    def cut_array(self, data: Any, batch: Batch, path: tuple[Any, ...]) -> Any:
        shape = tuple(data.shape)
        fitting = [dim for dim, size in enumerate(shape[: 1 if self.stacked else 2]) if size == batch.size]
        if len(fitting) == 2:
            self.square.add(path)
        if path not in self.dims:
            if len(fitting) == 1 and not (self.streamed and path in self.square):
                self.dims[path] = fitting[0]
            elif fitting and (self.given_dim >= 0 or (path and path[-1] in BATCH_FIRST)):
                self.dims[path] = max(self.given_dim, 0)
            elif fitting:
                raise Undecided(
                    f"either of two dimensions of a {shape} tensor could count its samples; "
                    "set batch_dim in [data]"
                )
        dim = self.dims.get(path)
        if dim is None or dim not in fitting or getattr(data, "is_sparse", False):
            raise Uncuttable(f"a batch of {batch.size} holds a tensor of shape {shape}; {ASK_FOR_INDICES}")
        part = data[(slice(None),) * dim + (slice(batch.first, batch.first + batch.count),)]
        # Copy, because a view would keep the whole batch alive, and might not reshape as expected.
        return part.clone() if isinstance(part, Tensor) else part.copy()
