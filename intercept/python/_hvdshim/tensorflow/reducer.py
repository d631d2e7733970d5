"""Sums the gradients of one backward pass of TensorFlow, with sharded tensors or plain batches.

A gradient is a list of arrays: none if it does not exist, one if it is dense, or else its values and indices.
"""

from __future__ import annotations

import array
from typing import Any

import numpy as np

from _hvdshim.gradient_round import Round, name_gradients
from _hvdshim.native import DUE_WEIGHTS, FIELDS, SPARSE, c
from _hvdshim.numpy_ops import arrays, variables

recent: list[Any] = []  # the variables of the last pass
_weights: list[int] = []  # their digest, for the next pass to compare
_named: list[int] = []


def look_at_weights() -> None:
    """Digests the weights if a check is due. Not for use in a graph, where weight decay may run early."""
    if not _weights and c.step_due() & DUE_WEIGHTS:
        _weights.append(variables.digest(recent))


def take_weights() -> int:
    return _weights.pop() if _weights else 0


def scaled(values: Any, factor: float) -> Any:
    """A scaled copy to sum in place, because TensorFlow may still use the original."""
    copy = arrays.empty(values.shape, values.dtype)
    if factor in (0, 1):
        copy[...] = values if factor else 0
    else:
        np.multiply(values, factor, out=copy, casting="unsafe")
    return copy


def name_after(sources: list[Any]) -> None:
    """Names the gradients for reports. Their numbers are valid only for one call of a tape."""
    if (ids := list(map(id, sources))) != _named:
        _named[:] = ids
        name_gradients(0, [str(getattr(each, "path", None) or getattr(each, "name", "")) for each in sources])


def allreduce_sparse(own: list[Any], source: Any, factor: float) -> list[Any]:
    if not (own and factor):
        own = [np.zeros((0, *source.shape[1:]), source.dtype.as_numpy_dtype), np.zeros(0, np.int64)]
    values, indices = scaled(own[0], factor), own[1].astype(np.int64)
    # Rows that do not depend on the samples, such as a position embedding's, must occur only once.
    if arrays.are_alike(indices) and len(np.unique(indices)) == len(indices):
        return [arrays.allreduce(values), indices]
    return [arrays.gather(values)[0], arrays.gather(indices)[0]]


def allreduce(sources: list[Any], gradients: list[Any], before: float, after: float) -> list[Any]:
    """Sums the gradients, with a factor before and after."""

    def supply(index: int, count: int, kind: int) -> int:
        term = np.zeros(sources[index].shape, sources[index].dtype.as_numpy_dtype)
        if own := gradients[index]:  # it is sparse on this rank
            np.add.at(term, own[1], scaled(own[0], before))
        totals[index] = [term]
        return arrays.address(term)

    name_after(sources)
    totals, exchange = list(gradients), Round(len(gradients), False)
    for index, own in enumerate(gradients):
        if len(own) == 2:
            exchange.table[index * FIELDS + 2] = SPARSE
        elif own:
            totals[index] = [total := scaled(own[0], before)]
            entry = arrays.address(total), total.size, arrays.type_of(total.dtype)
            exchange.table[index * FIELDS : (index + 1) * FIELDS] = array.array("q", entry)
    sparse = exchange.agree(supply)
    exchange.finish()
    for index in sparse:
        totals[index] = allreduce_sparse(gradients[index], sources[index], before)
    if after != 1:
        for values, *_ in filter(None, totals):
            np.multiply(values, after, out=values, casting="unsafe")
    return totals
