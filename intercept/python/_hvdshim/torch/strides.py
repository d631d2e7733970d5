"""Where one process would have the batch's dimension in memory.

That decides whether `reshape` copies, and in which order `randn_like` draws. A rank can read it from its
rows, unless some rank has a single one. Then the operation is tried on tensors without data.
"""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

MOST_REMEMBERED = 4096

_remembered: dict[str, list[Tensor] | None] = {}


def depth_of(tensor: Tensor, dim: int) -> int:
    """How many dimensions lie further out."""
    strides = tensor.stride()
    return sum(length > 1 and stride > strides[dim] for length, stride in zip(tensor.shape, strides))


def results_without_data(key: str, run: Callable[[], Any]) -> list[Tensor] | None:
    """None for an operation that needs data."""
    if key not in _remembered:
        if len(_remembered) >= MOST_REMEMBERED:
            _remembered.clear()
        try:
            _remembered[key] = run()
        except Exception:
            _remembered[key] = None
    return _remembered[key]
