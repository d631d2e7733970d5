"""Variables of Keras and TensorFlow. Every rank gets rank 0's values before they are used."""

from __future__ import annotations

import weakref
from typing import Any, Iterable

from _hvdshim.native import refuse
from _hvdshim.numpy_ops import arrays

_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id


def shapes_of(variables: list[Any]) -> list[int]:
    return [size for variable in variables for size in (*variable.shape, -1)]


def make_equal(variables: list[Any], what: str = "models") -> bool:
    """Broadcasts rank 0's values if any differ, and returns whether they did. Shared seeds make that rare."""
    if not arrays.are_alike(shapes_of(variables)):
        refuse(f"the ranks have built different {what}; the program must build the same on each")
    if not variables or arrays.are_alike([digest(variables) >> 1]):
        return False
    for variable in variables:
        variable.assign(arrays.from_rank_0(variable.numpy()))
    return True


def digest(variables: Iterable[Any]) -> int:
    return arrays.digest(variable.numpy() for variable in variables)


def is_new(thing: Any) -> bool:
    """True the first time that it is called with an object."""
    new = id(thing) not in _known
    if new:
        _known[id(thing)] = thing
    return new
