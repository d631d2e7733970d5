"""What the modules of the adapter share."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
import traceback
import weakref
from types import FrameType
from typing import Any, Callable, Iterator, TypeVar, cast

from _hvdshim import imports
from _hvdshim.native import RESEED, Batch, c
from _hvdshim.randomness import streams

Function = TypeVar("Function", bound=Callable[..., Any])


class Job:
    def __init__(self) -> None:
        self.thread: int | None = None  # the one that trains; none in a child of the rank
        self.shards = False  # PyTorch's batches are sharded tensors, and not plain ones of the rank's own
        self.in_step = False  # of an optimizer
        self.nested = False  # inside a model or a loader, where a module's call is no event
        self.divided = False  # the model now runs on this rank's own data
        self.batch = Batch()  # the one that the step works on
        self.fitting = False  # Keras runs the loop, and its batches are divided as they reach the step
        self.open_feeds: set[int] = set()  # of loaders that have delivered lately
        self.in_backward = False
        self.is_reducing = False  # the reducer sums that pass's gradients, now or after later ones
        self.for_samples = False  # that pass is for no variable
        self.passes = 0  # of PyTorch
        self.divided_passes = 0
        self.progress = 0  # batches and optimizer steps
        self.sample_digest = 0
        self.stepped: int | None = None  # the id of an optimizer that has stepped since the last batch
        self.midway: set[int] = set()  # those after whose step the same batch has been used again

    def is_here(self) -> bool:
        return self.thread == threading.get_ident()

    def draws_own(self) -> bool:
        return self.is_here() and bool(self.divided or (c.policy.partition == RESEED and streams.shared))

    def loss_digest(self, rows: int) -> int:
        """In `fit` a slice is known to be one, and differs from the others even if its loss does not."""
        return int(c.policy.rank) if self.fitting and rows == self.batch.count else 0

    def note_step(self, optimizer: int) -> None:
        """What follows may be the next epoch's shuffle, with the loader still open."""
        self.stepped = optimizer
        if optimizer not in self.midway and c.policy.partition != RESEED:
            streams.pause_own()

    def note_loop(self) -> None:
        """The loop goes on, so draws since the step were part of it. Uneven slices draw unevenly."""
        if streams.paused and c.policy.share != 1 / c.policy.size and streams.drew_in_pause():
            self.set_divided(True)

    def set_divided(self, divided: int) -> None:
        self.divided = bool(divided)
        if divided and self.stepped is not None:
            self.midway.add(self.stepped)
        if divided:
            streams.enter_own()
        elif c.policy.partition != RESEED:
            streams.leave_own()

    @contextlib.contextmanager
    def set_for_now(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


job = Job()
originals: dict[int, Any] = {}  # by the id of what has replaced them


def take_turn(first: Any, rest: Iterator[Any], batch: Batch) -> tuple[Any, list[Any]]:
    """This rank's of the next N items, and all of them. If too few are left, a repeat with no weight."""
    items = [first, *itertools.islice(rest, c.policy.size - 1)]
    batch.size = max(batch.size, 1)
    batch.count = batch.size if c.policy.rank < len(items) else 0
    return items[c.policy.rank % len(items)], items


@functools.lru_cache(None)
def warn_once(text: str) -> None:
    c.replica_warn(text.encode())


def forgetting(table: dict[int, Any], target: Any) -> weakref.ref[Any]:
    """A weak reference that takes the entry for its target's id out of `table` when the target goes."""
    key = id(target)
    return weakref.ref(target, lambda _: table.pop(key, None))


def call_site(within_line: bool = False) -> int:
    """Stands for the whole call stack, and is the same on every rank."""
    places: list[int] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith("<hvdshim>") and "/torch/_" not in file and "/tensorflow/python/" not in file:
            # The offset of a call changes when the interpreter specialises it, though an operator's does not.
            places.append(frame.f_lasti if within_line and not places else frame.f_lineno)
        frame = frame.f_back
    return hash(tuple(places)) % 2**63


def transparent(function: Function) -> Function:
    """For a wrapper that many calls share. torch.compile would compile it for each, and soon give up."""
    imports.after("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))
    return function


def eager(function: Function) -> Function:
    """Keeps torch.compile out of a function. It can neither trace a call into the library nor skip one."""
    target = function

    def hide(dynamo: Any) -> None:
        nonlocal target
        target = dynamo.disable(function)

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    imports.after("torch._dynamo", hide)
    return cast(Function, call)


def leave_graph(function: Any) -> None:
    """torch.compile puts PyTorch's own functions and layers into its graph unread, after one call with fake
    tensors. This answer to that call makes it run them eagerly. An export, for use elsewhere, stays whole."""
    callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]
    compiling = any(code.co_name == "get_fake_value" for code in callers)
    if compiling and not any("export" in code.co_name and "torch" in code.co_filename for code in callers):
        raise sys.modules["torch._subclasses.fake_tensor"].UnsupportedOperatorException(function)


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Puts `function` in the place of an attribute. It gets the original as its first argument."""
    original = getattr(owner, name)
    body = eager(function)

    @transparent
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return body(original, *args, **kwargs)

    functools.update_wrapper(replacement, original, updated=())
    originals[id(replacement)] = original
    setattr(owner, name, replacement)
