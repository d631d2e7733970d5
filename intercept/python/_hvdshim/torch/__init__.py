"""PyTorch under `partition = slice`: the program sees the whole batch, and each rank computes its rows.

A `Sharded` tensor has the whole batch's shape and holds this rank's rows. Any other tensor is replicated: all
ranks hold its value, and their gradients for it add up to the true one. A rule keeps an operation on the
rows. Every operation without one gathers, so a missing rule costs time and never changes a result.
"""

from __future__ import annotations


def install() -> None:
    from _hvdshim.torch import (
        backward,
        compiling,
        functions,
        hooks,
        loader,
        lockstep,
        modules,
        rules,
        threads,
    )

    for part in (rules, lockstep, loader, modules, backward, hooks, functions, compiling, threads):
        part.install()
