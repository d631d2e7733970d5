"""tf.data in a loop of the program's own: divides the batches as the program takes them."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops, structured_function
from tensorflow.python.eager import record
from tensorflow.python.ops import script_ops

from _hvdshim import nests
from _hvdshim.native import ALTERNATED, RESEED, SLICE, SLICED, WHOLE, Batch, Input, c, ok, ref
from _hvdshim.state import call_site, forgetting, job, replace, take_turn

BATCHING = ("Batch", "GroupByWindow")


class Loop:
    """Nothing says that a batch is for validation, except that it is used where no gradient follows."""

    def __init__(self) -> None:
        self.passes = 0
        self.fresh: list[int] = []  # the feeds that have delivered since the last backward pass
        self.earlier: set[int] = set()  # and before it
        self.idled = False  # a model or a function has run without a tape since the last delivery
        self.slice: Batch | None = None  # the latest, while the program may still have it
        self.has_python = False  # some pipeline runs Python in a thread, which may draw random numbers

    def note_delivery(self, feed: int) -> None:
        if self.idled and self.fresh and self.fresh[-1] != feed:
            c.feed_pause(self.fresh.pop(), True)
        self.fresh = [*(other for other in self.fresh if other != feed), feed]
        self.idled = False

    def note_pass(self) -> None:
        """Feeds that deliver together in every step are taken to train, and become so at the same time."""
        if self.idled and len(self.fresh) > 1 and not self.earlier.issuperset(self.fresh):
            for feed in self.fresh:
                c.feed_pause(feed, True)
        self.earlier, self.fresh = set(self.fresh) or self.earlier, []
        self.passes += 1


loop = Loop()
_slices: dict[int, weakref.ref[Any]] = {}
_feeds: weakref.WeakKeyDictionary[Any, dict[int, Feed]] = weakref.WeakKeyDictionary()


def set_batch(batch: Batch, divided: int) -> None:
    job.batch = batch
    if not (divided and loop.has_python):
        job.set_divided(divided)
    job.divided = bool(divided)


@contextlib.contextmanager
def using(inputs: list[Any]) -> Iterator[None]:
    """A model or a function runs."""
    passes, outermost, before = loop.passes, tf.executing_eagerly(), job.batch
    guessed = outermost and recognise(inputs)
    yield
    if outermost and passes == loop.passes and not record.could_possibly_record():
        loop.idled = True
        if guessed:
            set_batch(before, False)


def recognise(inputs: list[Any]) -> bool:
    """The program may have read ahead, or have run a validation since it took its batch. Returns whether only
    the size has made this a slice."""
    if job.divided or job.fitting or not loop.slice:
        return False
    field = next((item for item in nests.leaves(inputs) if nests.is_tensor(item) and item.shape), None)
    rows = (field.shape[0] if field is not None and len(field.shape) else 0) or 0
    if id(field) in _slices or (rows != job.batch.size and c.is_slice_size(rows)):
        set_batch(loop.slice, ok(c.step_forward(ref(loop.slice), ref(Input(True, rows)))))
    return job.divided and id(field) not in _slices


def batch_size_of(dataset: Any) -> int | None:
    """0 if the pipeline batches by a size that it does not show, and None if it does not batch."""
    waiting = [dataset]
    for stage in waiting:
        name = type(stage).__name__
        if "Unbatch" in name:
            continue
        if any(word in name for word in BATCHING):
            size = getattr(stage, "_batch_size", None)
            return 0 if size is None else int(size)
        waiting += stage._inputs()
    return None


class Feed:
    """A data set, as it is read from one place in the program."""

    def __init__(self, dataset: Any) -> None:
        self.number = ok(c.feed_open())
        self.batch_size = 0 if c.policy.batch_dim == 0 else batch_size_of(dataset)
        self.trains = False
        self.has_epochs = False  # a reading has gone on after its first batch

    def plan(self, data: Any) -> Batch:
        size = nests.size_of(data) if c.policy.partition == SLICE else 1
        if c.policy.partition == SLICE and (self.batch_size is None or size > self.batch_size > 0):
            size = 0
            c.feed_obstacle(
                b"the data set is not made by batch(); if its elements count their samples in the first "
                b"dimension, set batch_dim = 0 in [data]"
            )
        batch = Batch(WHOLE, size)
        c.feed_plan(self.number, True, 1, ref(batch))
        return batch


class Reading:
    """One pass over a feed."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.latest: list[Any] = []
        self.delivered: Batch | None = None
        self.passes_before = loop.passes

    def __del__(self) -> None:
        if job and job.is_here() and not job.fitting:
            self.end(exhausted=False)

    def end(self, exhausted: bool) -> None:
        c.feed_pause(self.feed.number, exhausted)
        job.open_feeds.discard(self.feed.number)
        if exhausted and self.feed.number in loop.fresh:
            loop.fresh.remove(self.feed.number)
        if job.batch is self.delivered and self.feed.number not in loop.fresh:
            set_batch(Batch(), False)

    def divide(self, data: Any, next_data: Callable[[], Any]) -> tuple[Any, Batch]:
        feed = self.feed
        if feed.trains:
            data = nests.equalise(data)
        batch = feed.plan(data)
        # The lines that train in one epoch may evaluate in the next.
        if batch.division == SLICED and feed.has_epochs and loop.passes == self.passes_before:
            batch = Batch(WHOLE, batch.size, 0, batch.size)
        feed.has_epochs |= self.delivered is not None
        if batch.division != WHOLE and not feed.trains:
            feed.trains, data = True, nests.equalise(data)
        if batch.division == ALTERNATED:
            return take_turn(data, map(nests.equalise, rest_of(next_data)), batch)[0], batch
        if batch.division == SLICED:
            loop.slice, data = batch, nests.cut(data, batch)
            _slices.update((id(field), forgetting(_slices, field)) for field in nests.leaves(data))
        return data, batch

    def deliver(self, next_data: Callable[[], Any]) -> Any:
        number = self.feed.number
        set_batch(job.batch, False)
        try:
            data = next_data()
            ok(c.feed_continues(number, True, True))
            self.latest = [data] if c.policy.partition >= RESEED else []
            data, batch = self.divide(data, next_data)
        except tf.errors.OutOfRangeError:
            if not (self.latest and ok(c.feed_continues(number, True, False))):
                self.end(exhausted=True)
                raise
            data, batch = self.latest[0], Batch(WHOLE, 1)
        self.delivered = batch
        loop.note_delivery(number)
        job.open_feeds.add(number)
        set_batch(batch, c.feed_deliver(number, True, ref(batch), 0))
        return data


def rest_of(next_data: Callable[[], Any]) -> Iterator[Any]:
    try:
        while True:
            yield next_data()
    except tf.errors.OutOfRangeError:
        return


def is_watched() -> bool:
    """Not in a program that trains with PyTorch, whose own loaders tell training from validation."""
    return job.is_here() and not job.fitting and not job.nested and not job.passes


def open_dataset(original: Any, dataset: Any) -> Any:
    iterator = original(dataset)
    if is_watched() and tf.executing_eagerly():
        feeds, site = _feeds.setdefault(dataset, {}), call_site()
        if site not in feeds:
            feeds[site] = Feed(dataset)
        iterator._hvdshim = Reading(feeds[site])
    return iterator


def next_batch(original: Any, iterator: Any) -> Any:
    reading = getattr(iterator, "_hvdshim", None)
    if reading and is_watched() and tf.executing_eagerly():
        return reading.deliver(lambda: original(iterator))
    return original(iterator)


def trace_stage(original: Any, stage: Any, *args: Any, **kwargs: Any) -> None:
    """A pipeline's functions run in threads of their own, on whole batches."""
    if not job.is_here():
        original(stage, *args, **kwargs)
        return
    with job.set_for_now(divided=False, thread=None):
        original(stage, *args, **kwargs)


def call_python(original: Any, *args: Any, **kwargs: Any) -> Any:
    loop.has_python |= not job.thread  # as it is while a stage is traced
    return original(*args, **kwargs)


def install() -> None:
    replace(tf.data.Dataset, "__iter__", open_dataset)
    replace(iterator_ops.OwnedIterator, "_next_internal", next_batch)
    replace(structured_function.StructuredFunctionWrapper, "__init__", trace_stage)
    replace(script_ops, "_internal_py_func", call_python)
