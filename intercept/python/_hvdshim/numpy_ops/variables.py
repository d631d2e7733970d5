"""Variables of Keras and TensorFlow: every rank gets the values of rank 0 before they matter."""

from __future__ import annotations

import weakref
from typing import Any, Iterable

from _hvdshim import arrays
from _hvdshim.native import refuse
from _hvdshim.state import forgetting

_known: dict[int, weakref.ref[Any]] = {}


def shapes_of(variables: list[Any]) -> list[int]:
    return [size for variable in variables for size in (*variable.shape, -1)]


def equalise(variables: list[Any], what: str = "models") -> bool:
    """Returns whether any differed. With shared seeds they mostly do not."""
    if not arrays.are_alike(shapes_of(variables)):
        refuse(f"the ranks have built different {what}; the program must build the same on each")
    if not variables or arrays.are_alike([digest(variables) >> 1]):
        return False
    for variable in variables:
        variable.assign(arrays.from_rank_0(variable.numpy()))
    return True


def digest(variables: Iterable[Any]) -> int:
    return arrays.digest(variable.numpy() for variable in variables)


def known() -> list[Any]:
    return [thing for reference in list(_known.values()) if hasattr(thing := reference(), "shape")]


def is_new(thing: Any) -> bool:
    """True once for each object."""
    new = id(thing) not in _known
    if new:
        _known[id(thing)] = forgetting(_known, thing)
    return new
