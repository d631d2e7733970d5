"""Rules for operations that change a tensor's shape, or the order of its dimensions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from _hvdshim.torch.sharded.context import unrecorded
from _hvdshim.torch.sharded.dispatch import RULES, VIEWS, Miss, data_of
from _hvdshim.torch.sharded.placement import Placement, at_dim, is_thin
from _hvdshim.torch.sharded.rules.table import NAMES, argument, dimension, first, integer, leader, need, rule
from _hvdshim.torch.sharded.tensor import Sharded, Source, as_view, fit, meta, wrap


def view_of(rows: Tensor, placement: Placement, function: Any, args: Any, kwargs: Any) -> Sharded:
    return as_view(wrap(rows, placement), Source(args[0], function, args[1:], kwargs, None))


def sizes_in(args: Any, kwargs: Any) -> list[int]:
    need(len(args) > 1 and not kwargs)
    sizes = args[1] if isinstance(args[1], (tuple, list)) else args[1:]
    return [size if type(size) is int else integer(size) for size in sizes]


@unrecorded
def shape_after(function: Any, args: Any, kwargs: Any) -> list[int]:
    """The result's global shape. It is found on a meta tensor, since `squeeze` must not see a single row."""
    return list(function(torch.empty(args[0].global_shape, device="meta"), *args[1:], **kwargs).shape)


@unrecorded
def can_view(x: Sharded, shape: list[int]) -> bool:
    try:
        meta(x).view(shape)
    except (RuntimeError, ValueError):
        return False
    return True


def placement_in(shape: list[int], x: Sharded) -> Placement:
    dim, outer, split = x.placement
    before = math.prod(x.global_shape[:dim]) * outer
    for at, length in enumerate(shape):
        if length % (before * split.total) == 0:
            return Placement(at, before, split)
        need(before % length == 0)
        before //= length
    raise Miss


@rule("T.view reshape flatten unflatten squeeze unsqueeze ravel", views=True)
def reshape(function: Any, args: Any, kwargs: Any) -> Any:
    x, name = first(args), NAMES[function]
    count = math.prod(x.global_shape)
    need(count)
    if name in ("view", "reshape"):
        shape = sizes_in(args, kwargs)
        if -1 in shape:
            shape[shape.index(-1)] = count // max(1, -math.prod(shape))
        need(math.prod(shape) == count and min(shape) > 0)
    else:
        shape = shape_after(function, args, kwargs)
    placement = placement_in(shape, x)
    own = shape.copy()
    own[placement.dim] = shape[placement.dim] // placement.split.total * placement.split.own
    rows = x.rows.reshape(own)
    if name in ("reshape", "flatten", "ravel"):
        is_view = rows.data_ptr() == x.rows.data_ptr()
        # The rows alone do not always show whether one process would copy.
        if x.whole is not None or is_thin(x.global_shape, x.placement):
            is_shared, is_view = is_view, can_view(x, shape)
            rows = rows.clone() if is_shared and not is_view else rows
        if not is_view:
            return wrap(rows, placement, tuple(shape))
    return as_view(wrap(rows, placement, tuple(shape)), Source(x, Tensor.view, (shape,), {}, None))


@rule("T.expand broadcast_to", views=True)
def expand(function: Any, args: Any, kwargs: Any) -> Any:
    x, sizes = first(args), sizes_in(args, kwargs)
    dim = x.placement.dim + len(sizes) - len(x.global_shape)
    need(dim >= x.placement.dim and sizes[dim] in (-1, x.global_shape[x.placement.dim]))
    sizes[dim] = -1
    return view_of(x.rows.expand(sizes), at_dim(x.placement, dim), function, args, kwargs)


@rule("T.repeat")
def repeat(function: Any, args: Any, kwargs: Any) -> Any:
    x, times = first(args), sizes_in(args, kwargs)
    dim, outer, split = x.placement
    at = dim + len(times) - len(x.global_shape)
    need(at >= dim and times[at] > 0)
    return wrap(x.rows.repeat(times), Placement(at, outer * times[at], split))


@rule("transpose swapaxes swapdims permute t movedim moveaxis", views=True)
def permute(function: Any, args: Any, kwargs: Any) -> Any:
    x, name = first(args), NAMES[function]
    order = list(range(len(x.global_shape)))
    if name == "permute":
        order = [dimension(dim, len(order)) for dim in sizes_in(args, kwargs)]
    else:
        need(name == "t" or len(args) == 3)
        a, b = (dimension(dim, len(order)) for dim in args[1:] or (0, -1))
        if name.startswith("move"):
            order.insert(b, order.pop(a))
        else:
            order[a], order[b] = order[b], order[a]
    rows = function(x.rows, *args[1:], **kwargs)
    return view_of(rows, at_dim(x.placement, order.index(x.placement.dim)), function, args, kwargs)


@rule("detach", views=True)
def alias(function: Any, args: Any, kwargs: Any) -> Any:
    x = first(args)
    return view_of(function(x.rows), x.placement, function, args, kwargs)


RULES[data_of] = alias
VIEWS.add(data_of)


@rule("torch.view_as_real torch.view_as_complex", views=True)
def as_other_type(function: Any, args: Any, kwargs: Any) -> Any:
    x = first(args)
    need(x.rows.is_complex() or x.placement.dim < len(x.global_shape) - 1)
    return alias(function, args, kwargs)


# For each function: the position of its `dim` argument, and the default.
PARTS = {
    "split": (2, 0),
    "split_with_sizes": (2, 0),
    "chunk": (2, 0),
    "unbind": (1, 0),
    "narrow": (1, None),
    "select": (1, None),
}


@rule(" ".join(PARTS), views=True)
def parts(function: Any, args: Any, kwargs: Any) -> Any:
    x, (at, default) = first(args), PARTS[NAMES[function]]
    dim, placement = dimension(argument(args, kwargs, at, "dim", default), len(x.global_shape)), x.placement
    need("axis" not in kwargs and not any(isinstance(each, Tensor) for each in (*args[1:], *kwargs.values())))
    if dim == placement.dim:  # `chunk` may take apart what `cat` has joined
        chunks = integer(argument(args, kwargs, 1, "chunks")) if NAMES[function] == "chunk" else 0
        need(chunks > 0 and placement.outer % chunks == 0)
        placement = Placement(dim, placement.outer // chunks, placement.split)
    elif dim < placement.dim and NAMES[function] in ("unbind", "select"):
        placement = at_dim(placement, placement.dim - 1)
    result = function(x.rows, *args[1:], **kwargs)
    if isinstance(result, Tensor):
        return view_of(result, placement, function, args, kwargs)
    return type(result)(
        as_view(wrap(rows, placement), Source(x, function, args[1:], kwargs, item))
        for item, rows in enumerate(result)
    )


@rule("torch.cat torch.concat torch.concatenate torch.stack")
def join(function: Any, args: Any, kwargs: Any) -> Any:
    stacks = NAMES[function] == "stack"
    x = leader(args[0])
    (dim, outer, split), count = x.placement, len(x.global_shape)
    along = dimension(argument(args, kwargs, 1, "dim", kwargs.get("axis", 0)), count + stacks)
    # `cat` skips an empty vector, which is how a key-value cache begins.
    joined = [tensor for tensor in args[0] if stacks or tensor.shape != (0,)]
    need(all(tensor.dim() == count and tensor.shape[dim] == x.global_shape[dim] for tensor in joined))
    need(all(tensor.layout == torch.strided for tensor in joined))
    pieces = [fit(each, x.placement) if stacks or each.shape != (0,) else each for each in args[0]]
    rows = function(pieces, along)
    if stacks:
        return wrap(rows, at_dim(x.placement, dim + (along <= dim)))
    return wrap(rows, Placement(dim, outer * len(joined) if along == dim else outer, split))
