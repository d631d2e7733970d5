"""Rules for operations along dimensions. A reduction over the batch is a local one and a collective."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.torch import tensors
from _hvdshim.torch.sharded import collectives
from _hvdshim.torch.sharded.placement import Placement, at_dim, split_into
from _hvdshim.torch.sharded.rules.pointwise import pointwise
from _hvdshim.torch.sharded.rules.table import NAMES, argument, broadcast, dimension, first, need, rule
from _hvdshim.torch.sharded.tensor import Sharded, map_tensors, wrap

EVERY = object()
HALVES = (torch.float16, torch.bfloat16)

# For each function: the position of its dimension argument, that argument's name, and its default.
ALONG = {
    "sum nansum mean prod var std var_mean std_mean": (1, "dim", EVERY),
    "max min amax amin argmax argmin any all logsumexp count_nonzero median": (1, "dim", EVERY),
    "norm linalg.vector_norm linalg.norm": (2, "dim", EVERY),
    "softmax log_softmax F.softmax F.log_softmax F.softmin cumsum cumprod logcumsumexp": (1, "dim", None),
    "F.glu sort argsort": (1, "dim", -1),
    "topk kthvalue": (2, "dim", -1),
    "F.normalize": (2, "dim", 1),
    "torch.flip": (1, "dims", None),
    "roll": (2, "dims", None),
    "repeat_interleave": (2, "dim", None),
}


def dimensions(given: Any, count: int) -> list[int]:
    listed = given if isinstance(given, (tuple, list)) else [given]
    return list(range(count)) if given is EVERY or not listed else [dimension(dim, count) for dim in listed]


def on_rows(function: Any, args: Any, kwargs: Any, dims: list[int]) -> Any:
    x = args[0]
    need(not any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values())))
    lower = sum(dim < x.placement.dim for dim in dims)
    count, fewer = len(x.global_shape), at_dim(x.placement, x.placement.dim - lower)
    result = function(x.rows, *args[1:], **kwargs)
    return map_tensors(lambda rows: wrap(rows, x.placement if rows.dim() == count else fewer), result)


def sum_over_batch(x: Sharded, dims: list[int], keepdim: bool, dtype: Any, divisor: int) -> Tensor:
    is_exact = not (x.rows.is_floating_point() or x.rows.is_complex())
    need(dtype is not None or not is_exact or not divisor)  # the mean of integers is an error
    wanted = dtype or (torch.int64 if is_exact else x.rows.dtype)
    need(wanted in tensors.TYPES and (not divisor or wanted.is_floating_point or wanted.is_complex))
    part = x.rows.sum(dims, keepdim, dtype=torch.float32 if wanted in HALVES else dtype)
    total = collectives.allreduce(part / divisor if divisor else part, call_sites.site())
    return total.to(wanted) if wanted in HALVES else total


def variance(name: str, args: Any, kwargs: Any, dims: list[int], keepdim: bool) -> Tensor:
    x = args[0]
    need(len(args) <= 2 and x.rows.dtype in (torch.float32, torch.float64))
    correction = kwargs.get("correction")
    correction = int(kwargs.get("unbiased", True)) if correction is None else correction
    count = math.prod(x.global_shape[dim] for dim in dims) - correction
    need(count > 0)
    result = (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim=keepdim) / count
    is_flat = result == 0  # PyTorch's std has a zero gradient there
    return result if name == "var" else result.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)


def in_two_stages(name: str, x: Sharded, dims: list[int], keepdim: bool) -> Tensor:
    """Reduces locally and then over the gathered results, for reductions such as amax and any."""
    need(not collectives.is_tracked(x.rows))  # ties would split the gradient differently than in one process
    need(name.startswith("am") or len(dims) in (1, len(x.global_shape)))
    part = getattr(x.rows, name)(dims if name.startswith("am") else dims[0], True)
    for dim in () if name.startswith("am") else dims[1:]:
        part = getattr(part, name)(dim, True)
    placement = Placement(x.placement.dim, 1, split_into([1] * len(x.placement.split.counts)))
    result = getattr(collectives.gather(part, placement, call_sites.site(), None), name)(placement.dim, True)
    return result if keepdim else result.squeeze(tuple(dims))


def over_the_batch(function: Any, args: Any, kwargs: Any, dims: list[int]) -> Any:
    x, name = args[0], NAMES[function]
    need(math.prod(x.global_shape) and len(set(dims)) == len(dims))
    need(kwargs.keys() <= {"dim", "axis", "keepdim", "dtype", "correction", "unbiased"})
    keepdim = argument(args, kwargs, 2, "keepdim", False)
    if name in ("sum", "mean"):
        count = math.prod(x.global_shape[dim] for dim in dims)
        return sum_over_batch(x, dims, keepdim, kwargs.get("dtype"), count if name == "mean" else 0)
    if name in ("var", "std"):
        return variance(name, args, kwargs, dims, keepdim)
    if name in ("max", "min") and len(args) == 1 and not kwargs:
        return in_two_stages(f"a{name}", x, dims, False)
    need(name in ("amax", "amin", "any", "all"))
    return in_two_stages(name, x, dims, keepdim)


def along(at: int, name: str, default: Any, function: Any, args: Any, kwargs: Any) -> Any:
    given = argument(args, kwargs, at, name, kwargs.get("axis"))
    if NAMES[function] in ("max", "min") and (isinstance(given, Tensor) or "other" in kwargs):
        return pointwise(function, args, kwargs)
    x = first(args)
    dims = dimensions(default if given is None else given, len(x.global_shape))
    if x.placement.dim not in dims:
        return on_rows(function, args, kwargs, dims)
    if NAMES[function] == "repeat_interleave" and type(argument(args, kwargs, 1, "repeats")) is int:
        need(argument(args, kwargs, 1, "repeats") > 0 and "output_size" not in kwargs)
        return wrap(function(x.rows, *args[1:], **kwargs), x.placement)
    return over_the_batch(function, args, kwargs, dims)


for _names, _dim_argument in ALONG.items():
    rule(_names)(functools.partial(along, *_dim_argument))


@rule("torch.cosine_similarity")
def cosine_similarity(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) >= 2)
    x, other = first(args), args[1]
    dim = dimension(argument(args, kwargs, 2, "dim", 1), len(x.global_shape))
    need(dim != x.placement.dim and other.dim() == x.dim())
    part = broadcast(other, x.placement, x.dim() - x.placement.dim, x.global_shape[x.placement.dim])
    rows = function(x.rows, part, *args[2:], **kwargs)
    return wrap(rows, at_dim(x.placement, x.placement.dim - (dim < x.placement.dim)))
