"""The table of operations that run on each rank's rows.

A rule gets the function and its arguments, with no mirrored tensor among them. It raises `Miss` before it has
changed anything if it does not apply. What it decides must rest on global shapes, so that all ranks agree.
"""

from __future__ import annotations

import importlib


def install() -> None:
    for name in (
        "pointwise",
        "describing",
        "views",
        "indexing",
        "reductions",
        "products",
        "layers",
        "losses",
    ):
        importlib.import_module(f"{__name__}.{name}")
