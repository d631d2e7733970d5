"""Which rows of a tensor each rank holds."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple, Sequence

from torch import Tensor

from _hvdshim.native import c, row_bounds
from _hvdshim.torch.sharded.context import now


class Split:
    """The ranks' shares of `total` units, in lowest terms, so that equal splits are the same object."""

    def __init__(self, counts: tuple[int, ...], rank: int) -> None:
        self.counts, self.rank = counts, rank
        self.total, self.least = sum(counts), min(counts)
        self.first, self.own = sum(counts[:rank]), counts[rank]


class Placement(NamedTuple):
    """Dimension `dim` consists of `outer` equal blocks, each divided among the ranks by `split`.

    This lets a reshape merge that dimension with its neighbours.
    """

    dim: int
    outer: int
    split: Split


_split = functools.lru_cache(4096)(Split)


def split_into(counts: Sequence[int]) -> Split:
    """The split with these counts, none of which may be 0."""
    unit = functools.reduce(math.gcd, counts)
    return _split(tuple(count // unit for count in counts), c.policy.rank)


@functools.lru_cache(4096)
def _even(rows: int, ranks: int) -> Split:
    bounds = row_bounds(rows)
    return split_into([bounds[rank + 1] - bounds[rank] for rank in range(ranks)])


def even(rows: int) -> Split | None:
    """The even split of `rows`, or None if some rank would get no row."""
    ranks, now.has_sharded = c.shards_ranks(), True
    return _even(rows, ranks) if rows >= ranks > 1 else None


def at_dim(placement: Placement, dim: int) -> Placement:
    return placement if dim == placement.dim else Placement(dim, placement.outer, placement.split)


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


def is_thin(shape: Sequence[int], placement: Placement) -> bool:
    """Whether some rank has a single row, so that its strides say nothing of the batch's dimension."""
    return shape[placement.dim] // placement.split.total * placement.split.least == 1


def depth_in(tensor: Tensor, dim: int) -> int:
    """How many dimensions have a larger stride than `dim`."""
    strides = tensor.stride()
    return sum(length > 1 and stride > strides[dim] for length, stride in zip(tensor.shape, strides))


def empty_whole(rows: Tensor, placement: Placement, depth: int | None, device: Any) -> Tensor:
    """An empty tensor of the global shape, with its dimensions in the memory order that one process would
    have. For a thin tensor, `depth` is the number of dimensions that lie outside the batch's."""
    shape, strides, dim = global_shape(rows, placement), rows.stride(), placement.dim
    is_moved = is_thin(shape, placement)
    placed = (at for at, length in enumerate(shape) if length > 1 and strides[at])
    order = sorted((at for at in placed if not (is_moved and at == dim)), key=lambda at: -strides[at])
    if is_moved and depth is not None:
        order.insert(depth, dim)
    for at in range(len(shape)):
        if at not in order:
            order.insert(at, at)
    empty = rows.new_empty([shape[at] for at in order], device=device)
    return empty if order == sorted(order) else empty.permute([order.index(at) for at in range(len(order))])
