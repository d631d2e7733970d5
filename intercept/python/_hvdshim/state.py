"""What the modules of the PyTorch adapter share."""

from __future__ import annotations

import functools
import sys
import threading
from types import FrameType
from typing import Any, Callable, TypeVar, cast

from _hvdshim import imports
from _hvdshim.native import RESEED, c
from _hvdshim.randomness import streams

Function = TypeVar("Function", bound=Callable[..., Any])


class Job:
    def __init__(self) -> None:
        self.thread: int | None = None  # the one that trains; none in a child of the rank
        self.nested = False  # inside a model or a loader, where a module's call is no event
        self.divided = False  # the model now runs on this rank's own data
        self.in_backward = False
        self.root = 1.0  # the factor that this backward pass began with
        self.passes = 0
        self.divided_passes = 0
        self.progress = 0  # batches and optimizer steps
        self.sample_digest = 0

    def is_here(self) -> bool:
        return self.thread == threading.get_ident()

    def set_divided(self, divided: int) -> None:
        self.divided = bool(divided)
        if divided:
            streams.enter_own()
        elif c.policy.partition != RESEED:
            streams.leave_own()


job = Job()


def call_site() -> int:
    """Stands for the whole call stack, and is the same on every rank."""
    places = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        places += (frame.f_code.co_firstlineno, frame.f_lasti)
        frame = frame.f_back
    return hash(tuple(places)) % 2**63


def eager(function: Function) -> Function:
    """Keeps torch.compile out of a function. It cannot trace a call into the library, and must not skip one."""
    target = function

    def hide(dynamo: Any) -> None:
        nonlocal target
        target = dynamo.disable(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    imports.after("torch._dynamo", hide)
    return cast(Function, call)


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Puts `function` in the place of an attribute. It gets the original as its first argument."""
    original = getattr(owner, name)
    body = eager(function)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return body(original, *args, **kwargs)

    functools.update_wrapper(replacement, original, updated=())
    replacement.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    setattr(owner, name, replacement)
