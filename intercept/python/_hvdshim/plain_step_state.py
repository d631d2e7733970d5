"""The step's state where each rank has ordinary batches of its own: Horovod's partitions, and Adasum."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterator

from _hvdshim.native import RESEED, SLICE, Batch, c
from _hvdshim.randomness import streams
from _hvdshim.step_state import job


def ranks_own_data() -> bool:
    """Whether each rank draws its own batches, as under `reseed` and `off`."""
    return bool(c.policy.partition >= RESEED)


class PlainStep:
    def __init__(self) -> None:
        self.divided = False  # the model now runs on this rank's own data; only `set_divided` changes this
        self.batch = Batch()  # the batch of the current step
        self.divided_passes = 0
        self.open_loaders: set[int] = set()  # the loader states that have recently delivered a batch
        self._stepped: int | None = None  # the id of an optimizer that has stepped since the last batch
        self._midway: set[int] = set()  # optimizers after whose step the same batch was used again

    def set_divided(self, divided: int, switch_streams: bool = True) -> None:
        """A divided step draws from the rank's own random stream, and any other from the shared one."""
        self.divided = bool(divided)
        if switch_streams and divided:
            if self._stepped is not None:
                self._midway.add(self._stepped)
            streams.enter_own()
        elif switch_streams and c.policy.partition != RESEED:
            streams.leave_own()

    @contextlib.contextmanager
    def divided_for_now(self, divided: bool) -> Iterator[None]:
        before = self.divided
        self.set_divided(divided, switch_streams=False)
        try:
            yield
        finally:
            self.set_divided(before, switch_streams=False)

    def note_batch(self, batch: Batch) -> None:
        self.batch, self._stepped = batch, None

    def is_sliced(self) -> bool:
        """Whether the step runs on a slice of a batch, which only Adasum's ranks do."""
        return self.divided and c.policy.partition == SLICE

    def draws_own(self) -> bool:
        return job.is_here() and bool(self.divided or (c.policy.partition == RESEED and streams.shared))

    def note_step(self, optimizer: int) -> None:
        """Pauses the rank's own stream, because the next epoch's shuffle may follow with the loader open."""
        self._stepped = optimizer
        if optimizer not in self._midway and c.policy.partition != RESEED:
            streams.pause_own()

    def note_loop(self) -> None:
        """The loop goes on, so draws since the step belong to it. Uneven slices make them differ by rank."""
        if streams.paused and c.policy.share != 1 / c.policy.size and streams.drew_in_pause():
            self.set_divided(True)


plain = PlainStep()


def take_turn(first: Any, rest: Iterator[Any], batch: Batch) -> tuple[Any, list[Any]]:
    """Takes N items, and returns this rank's and all. If too few are left, it repeats one with no weight."""
    items = [first, *itertools.islice(rest, c.policy.size - 1)]
    batch.size = max(batch.size, 1)
    batch.count = batch.size if c.policy.rank < len(items) else 0
    return items[c.policy.rank % len(items)], items
