"""A summed loss stands for the whole batch. Dividing it by `len(x)`, which counts one slice, needs care."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from _hvdshim import survey
from _hvdshim.native import Divisor, c, ok, ref
from _hvdshim.state import call_site, eager, job, transparent

ADDING = {
    "add",
    "add_",
    "__add__",
    "__radd__",
    "__iadd__",
    "sub",
    "sub_",
    "__sub__",
    "__rsub__",
    "__isub__",
    "neg",
    "__neg__",
}
SCALING = {"mul", "mul_", "__mul__", "__rmul__", "__imul__", "clone", "float", "double", "mean", "sum"}
DIVIDING = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"}

whole_counts: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # right as they are


class Total(Tensor):
    """A face for `value`, of which `part` comes from summed losses. It lasts until their backward pass."""

    value: Tensor
    part: Tensor
    counts: set[float]  # sizes of the losses' inputs
    born: int

    @classmethod
    @transparent
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(function, args, kwargs or {})


def wrap(value: Tensor, part: Tensor, counts: set[float]) -> Total:
    total: Total = value.as_subclass(Total)
    total.value, total.part, total.counts, total.born = value, part, counts, job.passes
    return total


def plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.value if isinstance(value, Total) else value


def is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.dim() == 0)


def divide(total: Total, divisor: Any) -> Total:
    is_tensor = isinstance(divisor, Tensor)
    own = float(divisor)
    asked = Divisor(
        call_site(within_line=True),
        is_tensor and not divisor.is_floating_point(),
        own in total.counts or survey.is_slice_size(own),
        own,
        own,
    )
    if id(divisor) not in whole_counts:
        ok(c.loss_divide(ref(asked)))
    part = total.part / asked.divisor
    value = total.value / asked.divisor
    if asked.other_divisor != asked.divisor:
        rest = (total.value - total.part) / asked.other_divisor
        value = part + rest
        rest.grad_fn.metadata[survey.DIVIDED] = True
    for result in (part, value):
        result.grad_fn.metadata[survey.DIVIDED] = True
    return wrap(value, part, total.counts)


@eager
def apply(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, values = getattr(function, "__name__", ""), plain(tuple(args))
    totals = [arg for arg in args if isinstance(arg, Total) and arg.born == job.passes]
    followed = (
        totals and not kwargs and torch.is_grad_enabled() and job.is_here() and all(map(is_scalar, values))
    )
    if (
        followed
        and name in DIVIDING
        and args[0] is totals[0]
        and not getattr(args[1], "requires_grad", False)
    ):
        return divide(args[0], values[1])
    part = None
    if followed and name in ADDING:
        zero = torch.zeros_like(totals[0].part)
        part = function(
            *(arg.part.clone() if any(arg is total for total in totals) else zero.clone() for arg in args)
        )
    elif followed and name in SCALING and len(totals) == 1:
        part = function(
            *(
                arg.part.clone() if arg is totals[0] else arg.clone() if isinstance(arg, Tensor) else arg
                for arg in args
            )
        )
    value = function(*values, **{key: plain(item) for key, item in kwargs.items()})
    return value if part is None else wrap(value, part, set().union(*(total.counts for total in totals)))
