"""Registers rules, and has the helpers that they share."""

from __future__ import annotations

import operator
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from _hvdshim.torch.sharded.dispatch import DESCRIBING, RULES, VIEWS, WRITES, Miss, Rule
from _hvdshim.torch.sharded.placement import Placement, at_dim, even
from _hvdshim.torch.sharded.tensor import Sharded, fit, whole

OWNERS = {
    "": (Tensor, torch),
    "T": (Tensor,),
    "torch": (torch,),
    "F": (functional,),
    "linalg": (torch.linalg,),
}
IN_PLACE_OPERATORS = {"add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor"}

NAMES: dict[Any, str] = {}


def functions(names: str) -> list[Any]:
    """Looks up names. `sum` is the method and torch's function; `T.sum`, `torch.sum` or `F.relu` is one."""
    found = []
    for word in names.split():
        prefix, _, name = word.rpartition(".")
        for function in filter(None, (getattr(owner, name, None) for owner in OWNERS[prefix])):
            if callable(function) and not isinstance(function, type):
                NAMES[function] = name
                found.append(function)
    return found


def writes(name: str) -> bool:
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name[3:-2] in IN_PLACE_OPERATORS)
    return name.endswith("_")


def rule(names: str, views: bool = False, describes: bool = False) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        for function in functions(names):
            (DESCRIBING if describes else RULES)[function] = handler
            if views:
                VIEWS.add(function)
            if writes(NAMES[function]):
                WRITES.add(function)
        return handler

    return register


def need(condition: Any) -> None:
    if not condition:
        raise Miss


def argument(args: Any, kwargs: Any, at: int, name: str, default: Any = None) -> Any:
    return args[at] if len(args) > at else kwargs.get(name, default)


def first(args: Any) -> Sharded:
    tensor = args[0]
    if type(tensor) is not Sharded:
        raise Miss
    return tensor


def integer(value: Any) -> int:
    need(not isinstance(value, (Tensor, bool)) and hasattr(value, "__index__"))
    return operator.index(value)


def dimension(value: Any, count: int) -> int:
    dim = integer(value)
    need(-count <= dim < count)
    return dim % count


def divided_along(tensor: Tensor, dim: int) -> Placement:
    """The placement for a layer that can be divided only along `dim`. Rows in another dimension are moved."""
    if type(tensor) is Sharded and tensor.placement.dim == dim:
        return tensor.placement
    split = even(tensor.shape[dim])
    if split is None:
        raise Miss
    return Placement(dim, 1, split)


def leader(values: Any) -> Sharded:
    """The operand whose placement the others take.

    One without a mirror is preferred, since a mirror can be split anew without communication.
    """
    found = None
    for value in values:
        if type(value) is Sharded:
            if value.whole is None:
                return value
            found = value if found is None else found
    if found is None:
        raise Miss
    return found


def broadcast(value: Any, placement: Placement, from_end: int, length: int) -> Any:
    """This rank's part of an operand that is broadcast, with dimensions matched from the last one."""
    if not isinstance(value, Tensor):
        return value
    shape = value.global_shape if type(value) is Sharded else value.shape
    if len(shape) < from_end or shape[-from_end] == 1:
        return whole(value)
    need(shape[-from_end] == length and (type(value) is Sharded or value.layout == torch.strided))
    return fit(value, at_dim(placement, len(shape) - from_end))


def replicated(args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Gathers the arguments that every rank needs whole, such as weights."""
    return [whole(value) for value in args], {key: whole(value) for key, value in kwargs.items()}
