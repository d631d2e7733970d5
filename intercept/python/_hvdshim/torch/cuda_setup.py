"""What PyTorch needs once a program trains on a GPU."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from _hvdshim.batches import mark, recognise
from _hvdshim.state import job, transparent

in_use = False


class Move:
    """A batch that is still recognised on the GPU need not be read back to be compared."""

    def __init__(self, original: Any) -> None:
        @functools.wraps(original)
        @transparent
        def move(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
            moved = original(tensor, *args, **kwargs)
            if moved is not tensor and (batch := recognise([tensor])):
                mark(moved, batch)
            return moved

        self.original, self.move = original, move

    def __get__(self, tensor: Tensor | None, owner: Any = None) -> Any:
        """`Tensor.to` stays what it was: subclasses look it up in their tables for __torch_function__."""
        return self.original if tensor is None else self.move.__get__(tensor, owner)


def begin_use() -> None:
    global in_use
    if not in_use and not job.shards:
        Tensor.to, Tensor.cuda = Move(Tensor.to), Move(Tensor.cuda)
    in_use = True


def in_this_thread() -> Any:
    """Autograd would run a GPU's nodes in another, beside the CPU's, and the library takes one caller."""
    return torch.autograd.set_multithreading_enabled(False) if in_use else contextlib.nullcontext()
