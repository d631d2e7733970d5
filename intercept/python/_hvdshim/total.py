"""A summed loss stands for the whole batch. Dividing it by `len(x)`, which counts one slice, needs care."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from _hvdshim.native import Divisor, c, ok, ref
from _hvdshim.state import call_site, eager, job, transparent
from _hvdshim.terms import DIVIDED

ADDING = {"add", "radd", "sub", "rsub", "neg"}
SCALING = {"mul", "rmul", "clone", "float", "double", "mean", "sum"}
DIVIDING = {"div", "divide", "true_divide", "truediv"}
IN_PLACE = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__itruediv__": "div", "__idiv__": "div"}

whole_counts: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # right as they are


class Total(Tensor):
    """A face for `value`, of which `part` comes from summed losses. It lasts until their backward pass."""

    value: Tensor
    part: Tensor
    terms: set[float]  # how many those losses have
    sizes: set[float]  # of their inputs
    born: int

    @classmethod
    @transparent
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(function, args, kwargs or {})


def wrap(value: Tensor, part: Tensor, terms: set[float], sizes: set[float]) -> Total:
    total: Total = value.as_subclass(Total)
    total.value, total.part, total.terms, total.sizes, total.born = value, part, terms, sizes, job.passes
    return total


def plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value.value if isinstance(value, Total) else value


def is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.dim() == 0)


def divide(total: Total, divisor: Any) -> Total:
    own, rest = float(divisor), total.value - total.part
    is_number = not isinstance(divisor, Tensor)
    counts = own in total.terms or (is_number and own in total.sizes)
    asked = Divisor(call_site(within_line=True), counts, is_number, float(rest.detach()), own, own)
    if id(divisor) not in whole_counts:
        ok(c.loss_divide(ref(asked)))
    part, rest = total.part / asked.divisor, rest / asked.other_divisor
    value = total.value / asked.divisor if asked.other_divisor == asked.divisor else part + rest
    for result in (part, rest, value):
        result.grad_fn.metadata[DIVIDED] = "count"
    if asked.other_divisor != asked.divisor:
        rest.grad_fn.metadata[DIVIDED] = "rest by size"
    return wrap(value, part, total.terms, total.sizes)


def follow(name: str, function: Any, args: Any, totals: list[Total]) -> Total | None:
    others = [plain(arg) for arg in args if arg is not totals[0]]
    if (
        name in DIVIDING
        and args[0] is totals[0]
        and others
        and not getattr(others[0], "requires_grad", False)
    ):
        return divide(args[0], others[0])
    if name in ADDING:
        zero = torch.zeros_like(totals[0].part)
        part = function(*(arg.part if any(arg is total for total in totals) else zero for arg in args))
    elif name in SCALING and len(totals) == 1:
        part = function(*(arg.part if arg is totals[0] else plain(arg) for arg in args))
    else:
        return None
    terms, sizes = (set().union(*(getattr(total, key) for total in totals)) for key in ("terms", "sizes"))
    return wrap(function(*plain(tuple(args))), part, terms, sizes)


@eager
def apply(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, values = getattr(function, "__name__", ""), plain(tuple(args))
    totals = [arg for arg in args if isinstance(arg, Total) and arg.born == job.passes]
    in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    changed = args[0] if in_place and isinstance(args[0], Total) else None
    name = IN_PLACE.get(name, name.strip("_"))
    if totals and not kwargs and torch.is_grad_enabled() and job.is_here() and all(map(is_scalar, values)):
        operands = (args[0].clone(), *args[1:]) if in_place and changed is None else args
        result = follow(name, getattr(Tensor, name, None) if in_place else function, operands, totals)
        if result is not None and changed is not None:
            changed.value, changed.part = result.value, result.part
            changed.terms, changed.sizes, changed.born = result.terms, result.sizes, result.born
            return changed
        if result is not None and in_place:  # on a plain tensor, such as a running sum that began as zeros
            return wrap(values[0].copy_(result.value), result.part, result.terms, result.sizes)
        if result is not None:
            return result
    if changed is not None:
        changed.born = -1
    return function(*values, **{key: plain(item) for key, item in kwargs.items()})
