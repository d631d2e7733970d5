"""What PyTorch needs once a program trains on a GPU."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from _hvdshim.batches import mark, recognise
from _hvdshim.state import transparent

in_use = False


def follow_moves(name: str) -> None:
    """A batch that is still recognised on the GPU need not be read back to be compared."""
    original = getattr(Tensor, name)

    @functools.wraps(original)
    @transparent
    def move(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        moved = original(tensor, *args, **kwargs)
        if moved is not tensor and (batch := recognise([tensor])):
            mark(moved, batch)
        return moved

    setattr(Tensor, name, move)


def begin_use() -> None:
    global in_use
    if not in_use:
        in_use = True
        follow_moves("to")
        follow_moves("cuda")


def in_this_thread() -> Any:
    """Autograd would run a GPU's nodes in another, beside the CPU's, and the library takes one caller."""
    return torch.autograd.set_multithreading_enabled(False) if in_use else contextlib.nullcontext()
