"""The state of the rank's thread while it works on sharded tensors."""

from __future__ import annotations

import functools
import os
from typing import Any, Callable, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# For exact comparisons with one process: dropout and loading use the shared stream too, which is slower.
SAME_DRAWS = "_HVDSHIM_SAME_DRAWS" in os.environ


class Context:
    def __init__(self) -> None:
        self.in_module = False
        self.rows = 0  # the size of the batch that the enclosing module was given
        self.recomputed = False  # backward may run this code again, and it must then do the same
        self.alone = False  # the rank is loading its own samples, and cannot reach the others
        self.pending: Any = None  # the running rule's operands, until operand_check.py has noted them
        self.is_holding = False  # operands are compared only when the outermost module returns
        self.recorder: Any = None
        self.compiler: Callable[[Any], Any] | None = None  # set inside code that the program compiles
        self.seed = 0.0  # in a backward pass: this rank's part of a replicated tensor's gradient
        self.divided = False  # the ranks have combined their rows since the last pass
        self.has_batch = False  # a batch has been reported for the next pass
        self.has_sharded = False  # some batch has been divided
        self.work = self.divided_work = 0  # elements computed, and not yet reported


now = Context()


def forbid_replay(why: str) -> None:
    """Rejects the running recording, if there is one, because a replay could not repeat this call."""
    if now.recorder is not None:
        now.recorder.refuse(why)


def primitive(function: Function) -> Function:
    """Makes a function a single operation in a recording, which a replay calls again."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return function(*args) if now.recorder is None else now.recorder.record(function, args, {})

    function.is_primitive = True  # type: ignore[attr-defined]
    return cast(Function, call)


def unrecorded(function: Function) -> Function:
    """Hides a function from recordings. For work on shapes, whose result is the same in every replay."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return function(*args) if now.recorder is None else now.recorder.ignore(function, args)

    return cast(Function, call)
