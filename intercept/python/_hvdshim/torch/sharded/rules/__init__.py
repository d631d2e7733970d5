"""The rules, which run operations on each rank's rows.

A rule gets the function and its arguments, with no mirrored tensor among them. If it does not apply, it
raises `Miss` before it has changed anything. It must decide by global shapes only, so that all ranks agree.
"""

from __future__ import annotations

import importlib


def install() -> None:
    for name in ("pointwise", "metadata", "views", "indexing", "reductions", "matmul", "layers", "losses"):
        importlib.import_module(f"{__name__}.{name}")
