"""What PyTorch needs once a program trains on a GPU."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from _hvdshim.patching import transparent
from _hvdshim.step_state import job
from _hvdshim.torch.plain.batches import mark, recognise

in_use = False


class Move:
    """Replaces Tensor.to and .cuda. A batch keeps its mark on the GPU, so it need not be read back."""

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
        """On the class, give the original: subclasses look it up in their __torch_function__ tables."""
        return self.original if tensor is None else self.move.__get__(tensor, owner)


def begin_use() -> None:
    global in_use
    if not in_use and not job.shards:
        Tensor.to, Tensor.cuda = Move(Tensor.to), Move(Tensor.cuda)
    in_use = True


def in_this_thread() -> Any:
    """Autograd would run a GPU's nodes in another thread, but the library takes one caller at a time."""
    if torch.cuda.is_initialized():
        return torch.autograd.set_multithreading_enabled(False)
    return contextlib.nullcontext()
