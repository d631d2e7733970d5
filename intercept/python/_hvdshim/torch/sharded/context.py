"""What the main thread is in the middle of."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# For comparing with one process: dropout and loading take the shared stream's draws too. That is slower.
SAME_DRAWS = "_HVDSHIM_SAME_DRAWS" in os.environ


class Context:
    def __init__(self) -> None:
        self.in_module = False
        self.rows = 0  # of the batch that the enclosing module was given
        self.recomputed = False  # backward may run this code again, and it must do the same then
        self.alone = False  # the rank loads its own samples, so the others are elsewhere
        self.recorder: Any = None
        self.compiler: Callable[[Any], Any] | None = None  # inside what the program has compiled
        self.seed = 0.0  # in a backward pass: this rank's part of a replicated tensor's gradient
        self.divided = False  # the ranks have combined their rows since the last pass
        self.has_batch = False  # the next pass has been given one
        self.has_sharded = False  # some batch has been divided
        self.work = self.divided_work = 0  # not yet reported


now = Context()


def forbid_replay(why: str) -> None:
    """For what a recording cannot repeat."""
    if now.recorder is not None:
        now.recorder.refuse(why)


def primitive(function: Function) -> Function:
    """A recording takes a call of this as one operation, and a replay calls it again."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return function(*args) if now.recorder is None else now.recorder.record(function, args, {})

    function.is_primitive = True  # type: ignore[attr-defined]
    return cast(Function, call)


def unrecorded(function: Function) -> Function:
    """For work on shapes, whose result is the same in every replay."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return function(*args) if now.recorder is None else now.recorder.ignore(function, args)

    return cast(Function, call)
