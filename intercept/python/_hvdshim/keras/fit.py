"""`fit` and `train_on_batch`: divides each batch as it reaches the step, and keeps the logs alike."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from typing import Any, Callable, Iterator

import keras
import numpy as np
from keras import ops

from _hvdshim import arrays, keras_optimizers, nests, rank, sites, variables
from _hvdshim.keras_ranks import ON_TORCH, is_own
from _hvdshim.native import (
    ALTERNATE,
    ALTERNATED,
    RESEED,
    SLICE,
    SLICED,
    WHOLE,
    Batch,
    Input,
    c,
    ok,
    ref,
    refuse_distributed,
)
from _hvdshim.state import job, replace, take_turn

_feeds: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()  # by the batch's size
_logs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of the latest step
_runs: list[Run] = []


def is_stateful(model: Any) -> bool:
    return any(getattr(layer, "stateful", False) for layer in model._flatten_layers())


def equalise_logs(logs: Any) -> Any:
    """For numbers that no metric has combined: a custom step's own, or a validation with random draws."""
    given = logs.items() if isinstance(logs, dict) else ()
    scalars = {
        name: np.asarray(ops.convert_to_numpy(value))
        for name, value in given
        if isinstance(value, (int, float)) or getattr(value, "shape", None) == ()
    }
    numbers = {name: value for name, value in scalars.items() if "float" in value.dtype.name}
    if not arrays.are_alike(*numbers.values()):
        logs.update(zip(numbers, map(float, arrays.average(list(numbers.values())))))
    return logs


class Run:
    """One call of `fit` or `train_on_batch`."""

    def __init__(self, model: Any, loops: bool) -> None:
        self.model, self.loops = model, loops
        self.feeds = _feeds.setdefault(model, {})
        self.prepared = not loops and bool(self.feeds)
        self.is_skipping = False  # on its way to a snapshot
        self.waiting: list[Any] = []  # batches, until there is one for each rank
        self.latest: tuple[Callable[[Any], Any], Any] | None = None

    def prepare(self, data: Any) -> None:
        """Rank 0 alone may have loaded a model."""
        model, optimizer = self.model, getattr(self.model, "optimizer", None)
        self.prepared = True
        if not arrays.are_alike(model.built, getattr(optimizer, "built", False)):
            model._symbolic_build(data_batch=data)
        if model.built:
            variables.equalise(model.variables)
        if getattr(optimizer, "built", False) and (variables.is_new(optimizer) or not c.policy.adasum):
            keras_optimizers.equalise(optimizer, [])

    def feed_for(self, size: int) -> int:
        key = size if c.policy.partition == SLICE else 0
        if key not in self.feeds:
            if c.policy.partition < RESEED and is_stateful(self.model):
                c.feed_obstacle(b"a stateful layer carries each sample over from one batch to the next")
                return -1
            self.feeds[key] = ok(c.feed_open())
        return self.feeds[key]

    def step(self, train: Callable[[Any], Any], data: Any, feed: int, batch: Batch) -> None:
        job.batch = batch
        if feed >= 0:
            c.feed_deliver(feed, True, ref(batch), 0)
        described = Input(True, batch.count)
        if c.policy.partition >= RESEED and c.step_is_unsure():
            described.digest = nests.digest(data)
        divided = ok(c.step_forward(ref(batch), ref(described)))
        if ON_TORCH:
            from _hvdshim.batches import mark

            mark(data, batch)
            job.set_divided(divided)
        job.divided = bool(divided)  # tf.data's threads may be drawing from Python's generators
        try:
            logs = train(data)
            _logs[self.model] = (
                equalise_logs(logs) if divided and not is_own(type(self.model).train_step) else logs
            )
        except Exception as error:
            rank.explain(error)
            raise
        finally:
            job.set_divided(False)
            job.batch = Batch()
            if feed >= 0:
                c.feed_pause(feed, True)

    def take(self, train: Callable[[Any], Any], data: Any) -> None:
        if self.is_skipping:
            return
        if not self.prepared:
            self.prepare(data)
        own_data = c.policy.partition >= RESEED
        if not own_data and (ON_TORCH or not job.shards):
            data = nests.equalise(data)
        if job.shards:  # it is divided inside the step
            _logs[self.model] = train(data)
            return
        size = nests.size_of(data)
        feed, batch = self.feed_for(size), Batch(WHOLE, size, 0, size)
        if not self.loops and c.policy.partition == ALTERNATE:
            c.feed_obstacle(b"train_on_batch is given one batch at a time, and no loader supplies them")
            feed = -1
        if feed >= 0:
            c.feed_plan(feed, True, 1, ref(batch))
        if own_data and self.loops:
            ok(c.feed_continues(feed, True, True))
        self.latest = train, data
        if batch.division == ALTERNATED:
            self.waiting.append(data)
            if len(self.waiting) == c.policy.size:
                self.take_turns()
        else:
            self.step(train, nests.cut(data, batch) if batch.division == SLICED else data, feed, batch)

    def take_turns(self) -> None:
        assert self.latest
        batch = Batch(ALTERNATED, nests.size_of(self.waiting[0]))
        data = take_turn(self.waiting[0], iter(self.waiting[1:]), batch)[0]
        self.waiting = []
        self.step(self.latest[0], data, self.feeds[0], batch)

    def end_epoch(self) -> None:
        if self.waiting:
            self.take_turns()
        while (
            self.latest and c.policy.partition >= RESEED and ok(c.feed_continues(self.feeds[0], True, False))
        ):
            self.step(*self.latest, self.feeds[0], Batch(WHOLE, 1))


@contextlib.contextmanager
def running(model: Any, loops: bool) -> Iterator[None]:
    rank.insist_on_main_thread()
    ok(c.replica_join())
    _runs.append(Run(model, loops))
    job.set_divided(False)
    try:
        with job.set_for_now(fitting=True):
            yield
    finally:
        _runs.pop()


def current_run() -> Run:
    return _runs[-1]


def is_running(model: Any) -> bool:
    return bool(_runs) and _runs[-1].model is model


def leave_loaders_whole() -> None:
    """The program may combine their batches with others of a fixed size, before it trains on them."""
    while job.open_feeds:
        c.feed_pause(job.open_feeds.pop(), True)


def fit(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    leave_loaders_whole()
    with running(model, loops=True):
        return original(model, *args, **kwargs)


def train_on_batch(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if job.divided and c.policy.partition < RESEED and job.is_here():  # a loader has divided it
        return original(model, *args, **kwargs)
    if c.policy.partition == SLICE:
        leave_loaders_whole()
    with running(model, loops=False):
        return original(model, *args, **kwargs)


def make_train_function(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    before = model.train_function
    result = original(model, *args, **kwargs)
    inner, owner = model.train_function, weakref.ref(model)

    def train_function(source: Any) -> Any:
        if not is_running(owner()):
            return inner(source)
        run, taken = _runs[-1], False
        for data in itertools.islice(source, run.model.steps_per_execution):
            run.take(lambda part: inner([part]), data)
            taken = True
        if not taken:
            raise StopIteration
        return _logs[run.model]

    if inner is not before:
        model.train_function = train_function
    return result


def make_test_function(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras would take several batches inside one graph, where their sizes are not known."""
    before = model.test_function
    result = original(model, *args, **kwargs)
    inner, owner = model.test_function, weakref.ref(model)

    def test_function(source: Any) -> Any:
        steps = getattr(owner(), "steps_per_execution", 1)
        if not (batches := list(itertools.islice(source, steps))):
            raise StopIteration
        return inner(batches)

    if inner is not before and model.steps_per_execution > 1:
        model.test_function = test_function
    return result


def epoch_logs(original: Any, model: Any, logs: Any) -> Any:
    if is_running(model) and job.is_here():
        _runs[-1].end_epoch()
    return original(model, logs)


def on_epoch_end(original: Any, callbacks: Any, epoch: int, logs: Any = None) -> Any:
    return original(callbacks, epoch, equalise_logs(logs) if _runs and job.is_here() else logs)


def run_whole(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not job.is_here():
        return original(*args, **kwargs)
    outer = _runs[:]
    _runs.clear()
    try:
        with job.set_for_now(divided=False, fitting=True):
            return original(*args, **kwargs)
    finally:
        _runs[:] = outer


def evaluate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 alone may have loaded the weights."""
    if not _runs and job.is_here() and not job.nested and not c.shards_are_interrupted() and model.built:
        c.site_enter(sites.site())
        variables.equalise(model.variables)
    return original(model, *args, **kwargs)


def refuse_distribution(original: Any, distribution: Any) -> Any:
    if distribution is not None:
        refuse_distributed("uses keras.distribution")
    return original(distribution)


def install() -> None:
    replace(keras.Model, "fit", fit)
    replace(keras.Model, "train_on_batch", train_on_batch)
    replace(keras.Model, "make_train_function", make_train_function)
    replace(keras.Model, "_get_metrics_result_or_logs", epoch_logs)
    replace(keras.callbacks.CallbackList, "on_epoch_end", on_epoch_end)
    for name in ("evaluate", "predict", "export"):
        replace(keras.Model, name, run_whole)
    if job.shards and not ON_TORCH:
        replace(keras.Model, "make_test_function", make_test_function)
        for name in ("evaluate", "predict"):
            replace(keras.Model, name, evaluate)
    replace(keras.distribution, "set_distribution", refuse_distribution)
