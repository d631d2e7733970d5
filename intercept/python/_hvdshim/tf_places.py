"""A tensor does not show whether it runs over the batch. So each place in the program is first seen on a
whole batch, and a shape that is another one on a slice is the batch's."""

from __future__ import annotations

import collections
import sys
from typing import Any

import tensorflow as tf

from _hvdshim import arrays
from _hvdshim.state import job
from _hvdshim.tf_data import loop

PASSING = (
    "_hvdshim.state",
    "tensorflow.python.autograph",
    "tensorflow.python.util",
    "keras.src.backend",
    "keras.src.ops",
    "keras.src.legacy.backend",
    "keras.src.utils.traceback_utils",
)


class Place:
    def __init__(self) -> None:
        self.shapes: set[tuple[int, Any]] = set()  # each with the size of its whole batch
        self.step, self.visits = -1, 0
        self.looped: set[int] = set()  # sizes of batches for each of whose samples it has run

    def is_per_sample(self) -> bool:
        """Then the ranks do not come here equally often."""
        return job.divided and job.batch.size in self.looped

    def has_slice(self, values: Any) -> bool:
        """On a whole batch this only learns."""
        size, shape = job.batch.size, tuple(values.shape) if values.shape.rank is not None else (None,)
        if not job.divided:
            self.shapes.add((size, shape))
            self.step, self.visits = loop.passes, self.visits + 1 if self.step == loop.passes else 1
            if self.visits >= size > 1 and size not in shape:
                self.looped.add(size)
        if not job.divided or self.is_per_sample():
            return False
        # A short last batch may have the shape of a slice, and a mask may give that of a batch to one rank.
        changed = None in shape or self.shapes.isdisjoint([(size, shape), (0, shape)])
        return bool(arrays.add_up(int(changed))) if tf.executing_eagerly() else changed


places: dict[Any, Place] = collections.defaultdict(Place)


def calling_line(within_line: bool = False) -> int | None:
    """For a hook. None if a framework, or the adapter, has called it for its own ends."""
    frame: Any = sys._getframe()
    while frame.f_code.co_name != "replacement":
        frame = frame.f_back
    while (module := frame.f_globals.get("__name__", "")).startswith(PASSING):
        frame = frame.f_back
    if module.startswith(("tensorflow.", "keras.", "_hvdshim.")):
        return None
    return hash((frame.f_code.co_filename, frame.f_lineno, within_line and frame.f_lasti)) % 2**63
