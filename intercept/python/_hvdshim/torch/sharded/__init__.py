"""PyTorch under `partition = slice`: the program sees the whole batch, and each rank computes its rows.

A `Sharded` tensor has the whole batch's shape and holds this rank's rows. Any other tensor is replicated: all
ranks hold its value, and their gradients for it ("parts") add up to the true one. A rule keeps an operation
on the rows. An operation without a rule gathers, which costs time and never changes a result.
"""

from __future__ import annotations

import importlib


def install() -> None:
    parts = "rules replica_sync loader module_call backward hooks autograd_functions compiling threads"
    # All are imported before any is installed, because some keep PyTorch's unpatched functions.
    for part in [importlib.import_module(f"{__name__}.{name}") for name in parts.split()]:
        part.install()
