"""In `accelerate`: tells a program whose ranks train and exchange nothing about `distribute`."""

from __future__ import annotations

import sys
from typing import Any

from _hvdshim import imports
from _hvdshim.native import c

COMMUNICATORS = ("libmpi", "libhorovod", "/horovod/")


def communicates(torch: Any) -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    with open("/proc/self/maps", errors="replace") as maps:
        loaded = maps.read()
    return "mpi4py.MPI" in sys.modules or any(name in loaded for name in COMMUNICATORS)


def watch(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    looked = False

    def on_step(*_: object) -> None:
        nonlocal looked
        if not looked and not communicates(torch):
            c.hint_at_distribute()
        looked = True

    register_optimizer_step_post_hook(on_step)


def start() -> None:
    imports.after("torch", lambda torch: watch(torch) if hasattr(torch, "compile") else None)
