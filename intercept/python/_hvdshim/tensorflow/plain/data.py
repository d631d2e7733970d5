"""tf.data in a custom training loop with plain batches. Divides each batch as the program takes it."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Iterator

import tensorflow as tf
from tensorflow.python.data.ops import iterator_ops, structured_function
from tensorflow.python.eager import record
from tensorflow.python.ops import script_ops

from _hvdshim.call_sites import stack_digest
from _hvdshim.native import ALTERNATED, SLICE, SLICED, WHOLE, Batch, Input, c, note_not_sharded, ok, ref
from _hvdshim.numpy_ops import batches
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain, ranks_own_data, take_turn
from _hvdshim.step_state import job
from _hvdshim.weak_tables import forgetting

BATCHING = ("Batch", "GroupByWindow")


class Loop:
    """Tells training data from validation data. The only sign of validation is that no gradient follows."""

    def __init__(self) -> None:
        self.passes = 0
        self.fresh: list[int] = []  # the loader states that have delivered since the last backward pass
        self.earlier: set[int] = set()  # those that delivered before that pass
        self.idled = False  # a model or a function has run without a tape since the last delivery
        self.slice: Batch | None = None  # the latest slice, which the program may still hold
        self.has_python = False  # a pipeline runs Python in a thread, which may draw random numbers

    def note_delivery(self, state: int) -> None:
        if self.idled and self.fresh and self.fresh[-1] != state:
            c.loader_state_pause(self.fresh.pop(), True)
        self.fresh = [*(other for other in self.fresh if other != state), state]
        self.idled = False

    def note_pass(self) -> None:
        """Loaders that deliver together in every step count as training loaders from the same step on."""
        if self.idled and len(self.fresh) > 1 and not self.earlier.issuperset(self.fresh):
            for state in self.fresh:
                c.loader_state_pause(state, True)
        self.earlier, self.fresh = set(self.fresh) or self.earlier, []
        self.passes += 1


loop = Loop()
_slices: dict[int, weakref.ref[Any]] = {}
_loader_states: weakref.WeakKeyDictionary[Any, dict[int, LoaderState]] = weakref.WeakKeyDictionary()


def set_batch(batch: Batch, divided: int) -> None:
    plain.batch = batch
    plain.set_divided(divided, switch_streams=not (divided and loop.has_python))


@contextlib.contextmanager
def using(inputs: list[Any]) -> Iterator[None]:
    """Wraps the call of a model or a tf.function on `inputs`."""
    passes, outermost, before = loop.passes, tf.executing_eagerly(), plain.batch
    guessed = outermost and recognise(inputs)
    yield
    if outermost and passes == loop.passes and not record.could_possibly_record():
        loop.idled = True
        if guessed:
            set_batch(before, False)


def recognise(inputs: list[Any]) -> bool:
    """Finds out whether the inputs are a slice: the program may have read ahead, or validated since it took
    its batch. Returns whether they were taken for a slice by their size alone."""
    if plain.divided or job.fitting or not loop.slice:
        return False
    tensors = filter(batches.is_tensor, batches.leaves(tf.nest, inputs))
    field = next((tensor for tensor in tensors if tensor.shape), None)
    rows = (field.shape[0] if field is not None and len(field.shape) else 0) or 0
    if id(field) in _slices or (rows != plain.batch.size and c.is_slice_size(rows)):
        set_batch(loop.slice, ok(c.step_forward(ref(loop.slice), ref(Input(True, rows)))))
    return plain.divided and id(field) not in _slices


def batch_size_of(dataset: Any) -> int | None:
    """The batch size of a pipeline: 0 if that is not visible, and None if the pipeline does not batch."""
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


class LoaderState:
    """A data set, as read from one place in the program."""

    def __init__(self, dataset: Any) -> None:
        self.number = ok(c.loader_state_open())
        self.batch_size = 0 if c.policy.batch_dim == 0 else batch_size_of(dataset)
        self.trains = False
        self.has_epochs = False  # some iterator has gone past its first batch

    def plan(self, data: Any) -> Batch:
        size = batches.size_of(tf.nest, data) if c.policy.partition == SLICE else 1
        if c.policy.partition == SLICE and (self.batch_size is None or size > self.batch_size > 0):
            size = 0
            note_not_sharded(
                "the data set is not made by batch(); if its elements count their samples in the first "
                "dimension, set batch_dim = 0 in [data]"
            )
        batch = Batch(WHOLE, size)
        c.loader_state_plan(self.number, True, 1, ref(batch))
        return batch


class Reading:
    """One iteration over a data set."""

    def __init__(self, state: LoaderState) -> None:
        self.state = state
        self.latest: list[Any] = []
        self.delivered: Batch | None = None
        self.passes_before = loop.passes

    def __del__(self) -> None:
        if job and job.is_here() and not job.fitting:
            self.end(exhausted=False)

    def end(self, exhausted: bool) -> None:
        c.loader_state_pause(self.state.number, exhausted)
        plain.open_loaders.discard(self.state.number)
        if exhausted and self.state.number in loop.fresh:
            loop.fresh.remove(self.state.number)
        if plain.batch is self.delivered and self.state.number not in loop.fresh:
            set_batch(Batch(), False)

    def divide(self, data: Any, next_data: Callable[[], Any]) -> tuple[Any, Batch]:
        state = self.state
        if state.trains:
            data = batches.make_equal(tf.nest, data)
        batch = state.plan(data)
        # The lines that train in one epoch may evaluate in the next.
        if batch.division == SLICED and state.has_epochs and loop.passes == self.passes_before:
            batch = Batch(WHOLE, batch.size, 0, batch.size)
        state.has_epochs |= self.delivered is not None
        if batch.division != WHOLE and not state.trains:
            state.trains, data = True, batches.make_equal(tf.nest, data)
        if batch.division == ALTERNATED:
            rest = (batches.make_equal(tf.nest, each) for each in rest_of(next_data))
            return take_turn(data, rest, batch)[0], batch
        if batch.division == SLICED:
            loop.slice, data = batch, batches.cut(tf.nest, data, batch)
            _slices.update((id(field), forgetting(_slices, field)) for field in batches.leaves(tf.nest, data))
        return data, batch

    def deliver(self, next_data: Callable[[], Any]) -> Any:
        number = self.state.number
        set_batch(plain.batch, False)
        try:
            data = next_data()
            ok(c.loader_state_continues(number, True, True))
            self.latest = [data] if ranks_own_data() else []
            data, batch = self.divide(data, next_data)
        except tf.errors.OutOfRangeError:
            if not (self.latest and ok(c.loader_state_continues(number, True, False))):
                self.end(exhausted=True)
                raise
            data, batch = self.latest[0], Batch(WHOLE, 1)
        self.delivered = batch
        loop.note_delivery(number)
        plain.open_loaders.add(number)
        set_batch(batch, c.loader_state_deliver(number, True, ref(batch), 0))
        return data


def rest_of(next_data: Callable[[], Any]) -> Iterator[Any]:
    with contextlib.suppress(tf.errors.OutOfRangeError):
        while True:
            yield next_data()


def is_watched() -> bool:
    """False in a program that trains with PyTorch, whose own loaders tell training from validation."""
    return job.is_here() and not job.fitting and not job.nested and not job.torch_passes


def open_dataset(original: Any, dataset: Any) -> Any:
    iterator = original(dataset)
    if is_watched() and tf.executing_eagerly():
        states, site = _loader_states.setdefault(dataset, {}), stack_digest()
        if site not in states:
            states[site] = LoaderState(dataset)
        iterator._hvdshim = Reading(states[site])
    return iterator


def next_batch(original: Any, iterator: Any) -> Any:
    reading = getattr(iterator, "_hvdshim", None)
    if reading and is_watched() and tf.executing_eagerly():
        return reading.deliver(lambda: original(iterator))
    return original(iterator)


def trace_stage(original: Any, stage: Any, *args: Any, **kwargs: Any) -> None:
    """Hides the tracing of a pipeline's function from the adapter, since it will run on whole batches."""
    if not job.is_here():
        original(stage, *args, **kwargs)
        return
    with plain.divided_for_now(False), job.set_for_now(thread=None):
        original(stage, *args, **kwargs)


def call_python(original: Any, *args: Any, **kwargs: Any) -> Any:
    loop.has_python |= not job.thread  # `trace_stage` clears the thread
    return original(*args, **kwargs)


def install() -> None:
    replace(tf.data.Dataset, "__iter__", open_dataset)
    replace(iterator_ops.OwnedIterator, "_next_internal", next_batch)
    replace(structured_function.StructuredFunctionWrapper, "__init__", trace_stage)
    replace(script_ops, "_internal_py_func", call_python)
