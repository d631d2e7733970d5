"""Rules for indexing, gathering and scattering."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.torch.sharded import collectives
from _hvdshim.torch.sharded.context import forbid_replay
from _hvdshim.torch.sharded.dispatch import WRITES
from _hvdshim.torch.sharded.placement import Placement, at_dim, split_into
from _hvdshim.torch.sharded.rules.table import (
    NAMES,
    broadcast,
    dimension,
    divided_along,
    first,
    integer,
    leader,
    need,
    rule,
)
from _hvdshim.torch.sharded.rules.views import view_of
from _hvdshim.torch.sharded.tensor import Sharded, fit, whole, wrap

ALL = slice(None)
INDEX_TYPES = (torch.int64, torch.int32)


def is_list_of_indices(item: Any) -> bool:
    if isinstance(item, Tensor):
        return type(item) is Tensor and item.dtype in INDEX_TYPES and item.dim() == 1
    return type(item) is list and all(type(index) is int for index in item)


def local_key(x: Sharded, given: Any) -> tuple[tuple[Any, ...], Placement, bool]:
    """Localises a key that keeps all rows. Also returns the result's placement, and whether it is a view."""
    key = list(given) if type(given) is tuple else [given]
    lists = 0
    for at, item in enumerate(key):
        if type(item) is slice:
            ends = item.start, item.stop, item.step
            key[at] = slice(*(end if end is None else integer(end) for end in ends))
        elif is_list_of_indices(item):
            lists += 1
        elif item is not None and item is not ...:
            key[at] = integer(item)
    # Together with other indices, a list may move its dimension to the front.
    need(not lists or (lists == 1 and not any(type(item) is int for item in key)))
    gaps = [at for at, item in enumerate(key) if item is ...]
    missing = len(x.global_shape) - sum(item is not None and item is not ... for item in key)
    need(len(gaps) <= 1 and missing >= 0)
    gap = gaps[0] if gaps else len(key)
    key[gap : gap + 1] = [ALL] * missing
    at = [at for at, item in enumerate(key) if item is not None][x.placement.dim]
    length = x.global_shape[x.placement.dim]
    need(type(key[at]) is slice and key[at].indices(length) == (0, length, 1))
    key[at] = ALL
    return tuple(key), at_dim(x.placement, sum(type(item) is not int for item in key[:at])), not lists


def is_mask_of_rows(key: Any, x: Tensor) -> bool:
    return bool(
        type(key) is Sharded
        and key.dtype == torch.bool
        and key.placement[:2] == (0, 1)
        and x.shape[: key.dim()] == key.shape
        and x.layout == torch.strided
    )


def select_by_mask(x: Tensor, mask: Sharded) -> Tensor:
    forbid_replay("it selects by a mask")
    rows = fit(x, mask.placement)[mask.rows]
    counts = collectives.gather_numbers(len(rows))
    need(min(counts))
    return wrap(rows, Placement(0, 1, split_into(counts)))


@rule("T.__getitem__", views=True)
def get_item(function: Any, args: Any, kwargs: Any) -> Any:
    x, key = args
    if is_mask_of_rows(key, x):
        return select_by_mask(x, key)
    if type(x) is not Sharded and type(key) is Sharded and key.dtype in INDEX_TYPES:  # a table lookup
        return wrap(x[key.rows], key.placement)
    key, placement, is_view = local_key(first(args), key)
    rows = x.rows[key]
    return view_of(rows, placement, function, (x, key), {}) if is_view else wrap(rows, placement)


@rule("T.__setitem__")
def set_item(function: Any, args: Any, kwargs: Any) -> Any:
    x, key, value = first(args), args[1], args[2]
    need(isinstance(value, (Tensor, int, float)))
    if is_mask_of_rows(key, x):
        need(key.placement == x.placement and (not isinstance(value, Tensor) or not value.dim()))
        x.rows[key.rows] = value
        return
    key, placement, is_view = local_key(x, key)
    need(is_view)
    from_end = sum(type(item) is not int for item in key) - placement.dim
    x.rows[key] = broadcast(value, placement, from_end, x.global_shape[x.placement.dim])


@rule("index_select")
def index_select(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) == 3)
    x, dim, index = args[0], dimension(args[1], args[0].dim()), args[2]
    if type(x) is Sharded and x.placement.dim != dim:
        return wrap(function(x.rows, dim, whole(index)), x.placement)
    # Each rank takes some of the indices, such as the edges in a graph network.
    need(index.dim() == 1 and x.layout == torch.strided)
    placement = divided_along(index, 0)
    return wrap(function(whole(x), dim, fit(index, placement)), at_dim(placement, dim))


@rule("index_add index_add_")
def add_into_replicated(function: Any, args: Any, kwargs: Any) -> Any:
    """Adds rows into a replicated tensor, as a graph network adds messages to its nodes."""
    need(len(args) == 4 and not kwargs and type(args[3]) is Sharded and type(args[0]) is not Sharded)
    target, dim, index, source = args
    placement, name = source.placement, NAMES[function].rstrip("_")
    need(dimension(dim, target.dim()) == placement.dim and target.dtype in (torch.float32, torch.float64))
    need(index.shape == (source.shape if name == "scatter_add" else (source.shape[placement.dim],)))
    own = fit(index, placement if name == "scatter_add" else at_dim(placement, 0))
    part = getattr(torch.zeros_like(target), f"{name}_")(dim, own, source.rows)
    total = collectives.allreduce(part, call_sites.site())
    return target.add_(total) if function in WRITES else target + total


@rule("gather scatter scatter_ scatter_add scatter_add_")
def by_index(function: Any, args: Any, kwargs: Any) -> Any:
    """A gather or scatter along another dimension than the batch's keeps each element in its row."""
    need(len(args) >= 3 or "index" in kwargs)
    adds_rows = "add" in NAMES[function] and len(args) == 4 and type(args[3]) is Sharded
    if adds_rows and dimension(args[1], args[0].dim()) == args[3].placement.dim:
        return add_into_replicated(function, args, kwargs)
    given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    x = first(args) if NAMES[function].endswith("_") else leader(given)
    dim, count = x.placement.dim, len(x.global_shape)
    need(dimension(args[1] if len(args) > 1 else kwargs.get("dim"), count) != dim)
    need(all(tensor.dim() == count and tensor.shape[dim] == x.global_shape[dim] for tensor in given))
    need(not kwargs.get("sparse_grad"))

    def part(value: Any) -> Any:
        return fit(value, x.placement) if isinstance(value, Tensor) else value

    rows = function(*map(part, args), **{key: part(value) for key, value in kwargs.items()})
    return x if rows is x.rows else wrap(rows, x.placement)
