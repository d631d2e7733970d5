"""The tensors of a graph that is being partitioned, and conversions between their layouts."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow as tf

from _hvdshim import call_sites
from _hvdshim.native import c
from _hvdshim.tensorflow import bridge
from _hvdshim.tensorflow.sharded import collectives
from _hvdshim.tensorflow.sharded.collectives import Split, with_length
from _hvdshim.tensorflow.sharded.rules import SUM


class Unpartitionable(Exception):
    """The graph cannot be partitioned at this scope, as when a list of sharded tensors is needed whole."""


class Layout(NamedTuple):
    """What is known of a tensor before it is computed."""

    shape: tuple[int, ...] | None = None  # the whole tensor's, if it is fully known
    dim: int | None = None  # the split dimension; None for a whole tensor, SUM for a partial sum
    split: Split | None = None
    constant: tuple[Any, ...] | None = None  # the elements of a small constant
    element: Any = None  # for a list, the Layout of its elements, or EMPTY
    dtype: Any = None  # for a list, the type of its elements
    length: int | None = None  # for a list, the number of its elements

    @property
    def has_rows(self) -> bool:
        return self.split is not None

    @property
    def holds_rows(self) -> bool:
        return isinstance(self.element, Layout) and (self.element.has_rows or self.element.holds_rows)

    def own_shape(self) -> tuple[int, ...] | None:
        if self.split is None or self.shape is None or self.dim is None:
            return self.shape
        return with_length(self.shape, self.dim, self.split.span(self.shape[self.dim])[1])


EMPTY = "empty"  # the `element` of a list that has had none yet


def known_shape(tensor: Any) -> tuple[int, ...] | None:
    return tuple(tensor.shape) if tensor.shape.is_fully_defined() else None


class Value:
    def __init__(
        self, tensor: Any, layout: Layout | None = None, line: Callable[[], str] = call_sites.line
    ) -> None:
        self.tensor, self.line = tensor, line
        self.layout = layout or Layout(known_shape(tensor))
        self.gathered = tensor if self.layout.dim is None else None
        self.cuts: dict[tuple[int, Split], Any] = {}
        self.is_tentative = False  # a list in a loop's trial, which takes its next element's layout
        if self.layout.shape is not None:
            tensor.set_shape(self.layout.own_shape())

    @classmethod
    def of_constant(cls, array: Any, dtype: Any) -> Value:
        array = np.asarray(array, dtype.as_numpy_dtype)
        return cls(tf.constant(array), Layout(array.shape, constant=tuple(array.ravel().tolist())))

    @property
    def is_partial(self) -> bool:
        return self.layout.dim == SUM and self.gathered is None

    def copy(self) -> Value:
        """A copy for an inner graph, whose cached cuts and gathers must not be used outside that graph."""
        if self.layout.dim == SUM:
            return Value(self.whole(), line=self.line)
        copy = Value(self.tensor, self.layout, self.line)
        copy.gathered = self.gathered
        return copy

    def whole(self, line: Callable[[], str] | None = None) -> Any:
        if self.layout.holds_rows:
            raise Unpartitionable
        if self.gathered is None:
            shape, dim, split = self.layout[:3]
            site = call_sites.number((line or self.line)())

            def combine(own: Any) -> list[Any]:
                if split and shape and dim is not None:
                    return [collectives.allgather(own, dim, shape[dim], split, site)]
                return [collectives.allreduce(own, site)]

            (self.gathered,) = bridge.call(combine, [self.tensor], [(self.tensor.dtype, shape)])
        return self.gathered

    def rows(self, dim: int, split: Split) -> Any:
        if self.layout[1:3] == (dim, split):
            return self.tensor
        if (dim, split) not in self.cuts:
            assert self.layout.shape
            self.cuts[dim, split] = cut(self.whole(), self.layout.shape, dim, split)
        return self.cuts[dim, split]

    def part(self) -> Any:
        """This rank's term of a sum that gives the tensor."""
        if self.layout.dim == SUM:
            return self.tensor
        whole = self.whole()
        return tf.zeros_like(whole) if c.policy.rank else whole


def cut(whole: Any, shape: tuple[int, ...], dim: int, split: Split) -> Any:
    first, count = split.span(shape[dim])
    begin = with_length([0] * len(shape), dim, first)
    return tf.raw_ops.Slice(input=whole, begin=begin, size=with_length(shape, dim, count))
