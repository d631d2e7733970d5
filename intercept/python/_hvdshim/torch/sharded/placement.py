"""Which rows of a tensor each rank holds."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Sequence

from torch import Tensor

from _hvdshim.native import c
from _hvdshim.torch.context import now


class Split:
    """The ranks' parts of `total` units. They have no common divisor, so equal splits are one object."""

    def __init__(self, counts: tuple[int, ...], rank: int) -> None:
        self.counts, self.rank = counts, rank
        self.total, self.least = sum(counts), min(counts)
        self.first, self.own = sum(counts[:rank]), counts[rank]


class Placement(NamedTuple):
    """Dimension `dim` reads as outer x units x inner, so that it can be merged with its neighbours."""

    dim: int
    outer: int
    split: Split


_split = functools.lru_cache(4096)(Split)


def split_into(counts: Sequence[int]) -> Split:
    """No count is 0."""
    unit = functools.reduce(math.gcd, counts)
    return _split(tuple(count // unit for count in counts), c.policy.rank)


@functools.lru_cache(4096)
def _even(rows: int, ranks: int) -> Split:
    return split_into([rows // ranks + (rank < rows % ranks) for rank in range(ranks)])


def even(rows: int) -> Split | None:
    """None if some rank would get no row."""
    ranks, now.has_sharded = c.shards_ranks(), True
    return _even(rows, ranks) if rows >= ranks > 1 else None


def cut(tensor: Tensor, placement: Placement) -> Tensor:
    """This rank's rows of a replicated tensor."""
    dim, outer, split = placement
    inner = tensor.shape[dim] // (outer * split.total)
    if outer == 1:
        return tensor.narrow(dim, split.first * inner, split.own * inner)
    rows = tensor.unflatten(dim, (outer, split.total * inner))
    return rows.narrow(dim + 1, split.first * inner, split.own * inner).flatten(dim, dim + 1)


def global_shape(rows: Tensor, placement: Placement) -> tuple[int, ...]:
    shape, (dim, _, split) = list(rows.shape), placement
    shape[dim] = shape[dim] // split.own * split.total
    return tuple(shape)


def is_thin(length: int, split: Split) -> bool:
    """Whether some rank has a single row of this many. Its strides then say nothing about that dimension."""
    return length // split.total * split.least == 1


def empty_whole(rows: Tensor, placement: Placement, depth: int | None, device: Any) -> Tensor:
    """A tensor of the global shape, whose dimensions lie in memory in the order of one process's. For a thin
    one, `depth` says how many lie outside the batch's."""
    shape, strides, dim = global_shape(rows, placement), rows.stride(), placement.dim
    is_moved = is_thin(shape[dim], placement.split)
    order = sorted(
        (
            at
            for at, length in enumerate(shape)
            if length > 1 and strides[at] and not (is_moved and at == dim)
        ),
        key=lambda at: -strides[at],
    )
    if is_moved and depth is not None:
        order.insert(depth, dim)
    for at in range(len(shape)):
        if at not in order:
            order.insert(at, at)
    empty = rows.new_empty([shape[at] for at in order], device=device)
    return empty if order == sorted(order) else empty.permute([order.index(at) for at in range(len(order))])
