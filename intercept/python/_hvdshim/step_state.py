"""Where the rank is in its training step, as far as more than one package needs to know."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator


class Job:
    def __init__(self) -> None:
        # Set by rank_lifecycle.py and threads.py.
        self.thread: int | None = None  # the thread that may call collectives; None in a child
        self.is_whole = False  # the ranks have stopped dividing the work
        self.shards = False  # the program sees whole batches, and not plain batches of this rank's
        # Each is set for the length of a call, by the wrapper of that call.
        self.fitting = False  # inside Keras's loop, which divides a batch when it reaches the step
        self.nested = False  # inside a model or a loader, where module calls are not intercepted
        self.loads_own_samples = False  # so rank 0 cannot log the same messages
        self.in_backward = False
        self.in_step = False  # inside an optimizer's step
        self.torch_passes = 0  # counted by torch/backward_pass.py

    def speaks(self) -> bool:
        """Whether this thread can reach the other ranks."""
        return self.thread == threading.get_ident()

    def is_here(self) -> bool:
        """Whether the adapter follows what this thread does."""
        return self.thread == threading.get_ident() and not self.is_whole

    @contextlib.contextmanager
    def set_for_now(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)


job = Job()
