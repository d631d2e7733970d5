"""Keras's `fit` and `train_on_batch`. Divides each batch as it reaches the step, and keeps logs equal."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from typing import Any, Callable, Iterator

import keras
import numpy as np
from keras import ops

from _hvdshim import call_sites, rank_lifecycle, threads
from _hvdshim.keras import optimizer_step
from _hvdshim.keras.collectives import ON_TORCH, is_own
from _hvdshim.native import (
    ALTERNATE,
    ALTERNATED,
    SLICE,
    SLICED,
    WHOLE,
    Batch,
    Input,
    c,
    note_not_sharded,
    ok,
    ref,
    refuse_distributed,
)
from _hvdshim.numpy_ops import arrays, batches, variables
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain, ranks_own_data, take_turn
from _hvdshim.step_state import job

# For each model, the library's loader states by batch size.
_loader_states: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
_logs: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # each model's latest logs
_runs: list[Run] = []


def average_logs(logs: Any) -> Any:
    """Averages logs that no metric has combined: a custom step's, or a validation's with random draws."""
    scalars = {}
    for name, value in logs.items() if isinstance(logs, dict) else ():
        if isinstance(value, (int, float)) or getattr(value, "shape", None) == ():
            scalars[name] = np.asarray(ops.convert_to_numpy(value))
    numbers = {name: value for name, value in scalars.items() if "float" in value.dtype.name}
    if not arrays.are_alike(*numbers.values()):
        logs.update(zip(numbers, map(float, arrays.average(list(numbers.values())))))
    return logs


class Run:
    """One call of `fit` or `train_on_batch`."""

    def __init__(self, model: Any, loops: bool) -> None:
        self.model, self.loops = model, loops
        self.states = _loader_states.setdefault(model, {})
        self.prepared = not loops and bool(self.states)
        self.is_skipping = False  # a resumed `fit` skips the steps before its snapshot
        self.waiting: list[Any] = []  # batches held back until there is one for each rank
        self.latest: tuple[Callable[[Any], Any], Any] | None = None

    def prepare(self, data: Any) -> None:
        """Gives all ranks the model and optimizer of rank 0, which alone may have loaded a checkpoint."""
        model, optimizer = self.model, getattr(self.model, "optimizer", None)
        self.prepared = True
        if not arrays.are_alike(model.built, getattr(optimizer, "built", False)):
            model._symbolic_build(data_batch=data)
        if model.built:
            variables.make_equal(model.variables)
        if getattr(optimizer, "built", False) and (variables.is_new(optimizer) or not c.policy.adasum):
            optimizer_step.make_equal(optimizer, [])

    def state_for(self, size: int) -> int:
        key = size if c.policy.partition == SLICE else 0
        if key not in self.states:
            is_stateful = any(getattr(layer, "stateful", False) for layer in self.model._flatten_layers())
            if is_stateful and not ranks_own_data():
                note_not_sharded("a stateful layer carries each sample over from one batch to the next")
                return -1
            self.states[key] = ok(c.loader_state_open())
        return self.states[key]

    def step(self, train: Callable[[Any], Any], data: Any, state: int, batch: Batch) -> None:
        plain.batch = batch
        if state >= 0:
            c.loader_state_deliver(state, True, ref(batch), 0)
        described = Input(True, batch.count)
        if ranks_own_data() and c.step_is_unsure():
            described.digest = batches.digest(batches.leaves(keras.tree, data))
        divided = ok(c.step_forward(ref(batch), ref(described)))
        if ON_TORCH:
            from _hvdshim.torch.plain.batches import mark

            mark(data, batch)
        plain.set_divided(divided, switch_streams=ON_TORCH)  # tf.data's threads may be drawing from them
        try:
            logs = train(data)
            is_custom = divided and not is_own(type(self.model).train_step)
            _logs[self.model] = average_logs(logs) if is_custom else logs
        except Exception as error:
            rank_lifecycle.explain(error)
            raise
        finally:
            plain.set_divided(False)
            plain.batch = Batch()
            if state >= 0:
                c.loader_state_pause(state, True)

    def take(self, train: Callable[[Any], Any], data: Any) -> None:
        if self.is_skipping:
            return
        if not threads.may_divide():
            _logs[self.model] = train(data)
            return
        if not self.prepared:
            self.prepare(data)
        if not ranks_own_data() and (ON_TORCH or not job.shards):
            data = batches.make_equal(keras.tree, data)
        if job.shards:  # the batch is sharded inside the step
            _logs[self.model] = train(data)
            return
        size = batches.size_of(keras.tree, data)
        state, batch = self.state_for(size), Batch(WHOLE, size, 0, size)
        if not self.loops and c.policy.partition == ALTERNATE:
            note_not_sharded("train_on_batch is given one batch at a time, and no loader supplies them")
            state = -1
        if state >= 0:
            c.loader_state_plan(state, True, 1, ref(batch))
        if ranks_own_data() and self.loops:
            ok(c.loader_state_continues(state, True, True))
        self.latest = train, data
        if batch.division == ALTERNATED:
            self.waiting.append(data)
            if len(self.waiting) == c.policy.size:
                self.take_turns()
        else:
            own = batches.cut(keras.tree, data, batch) if batch.division == SLICED else data
            self.step(train, own, state, batch)

    def take_turns(self) -> None:
        assert self.latest
        batch = Batch(ALTERNATED, batches.size_of(keras.tree, self.waiting[0]))
        data = take_turn(self.waiting[0], iter(self.waiting[1:]), batch)[0]
        self.waiting = []
        self.step(self.latest[0], data, self.states[0], batch)

    def end_epoch(self) -> None:
        if self.waiting:
            self.take_turns()
        while self.latest and ranks_own_data() and ok(c.loader_state_continues(self.states[0], True, False)):
            self.step(*self.latest, self.states[0], Batch(WHOLE, 1))


@contextlib.contextmanager
def running(model: Any, loops: bool) -> Iterator[None]:
    ok(c.distribute_join())
    _runs.append(Run(model, loops))
    plain.set_divided(False)
    try:
        with job.set_for_now(fitting=True):
            yield
    finally:
        _runs.pop()


def current_run() -> Run:
    return _runs[-1]


def is_running(model: Any) -> bool:
    return job.is_here() and bool(_runs) and _runs[-1].model is model


def leave_loaders_whole() -> None:
    """Stops loaders from dividing. The program may join their batches with others of a fixed size first."""
    while plain.open_loaders:
        c.loader_state_pause(plain.open_loaders.pop(), True)


def fit(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not threads.is_followed(may_take_over=True):
        return original(model, *args, **kwargs)
    leave_loaders_whole()
    with running(model, loops=True):
        return original(model, *args, **kwargs)


def train_on_batch(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    is_divided = plain.divided and not ranks_own_data()  # a loader has divided the batch
    if not threads.is_followed(may_take_over=True) or is_divided:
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
    """Fetches batches in Python. Keras would fetch several in one graph, where their sizes are unknown."""
    before = model.test_function
    result = original(model, *args, **kwargs)
    inner, owner = model.test_function, weakref.ref(model)

    def test_function(source: Any) -> Any:
        steps = getattr(owner(), "steps_per_execution", 1)
        if not (taken := list(itertools.islice(source, steps))):
            raise StopIteration
        return inner(taken)

    if inner is not before and model.steps_per_execution > 1:
        model.test_function = test_function
    return result


def epoch_logs(original: Any, model: Any, logs: Any) -> Any:
    if is_running(model):
        _runs[-1].end_epoch()
    return original(model, logs)


def on_epoch_end(original: Any, callbacks: Any, epoch: int, logs: Any = None) -> Any:
    return original(callbacks, epoch, average_logs(logs) if _runs and job.is_here() else logs)


def run_whole(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not job.is_here():
        return original(*args, **kwargs)
    outer = _runs[:]
    _runs.clear()
    try:
        with plain.divided_for_now(False), job.set_for_now(fitting=True):
            return original(*args, **kwargs)
    finally:
        _runs[:] = outer


def evaluate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives all ranks the weights of rank 0, which alone may have loaded them."""
    is_followed = job.is_here() and not job.nested and not c.shards_are_interrupted()
    if not _runs and is_followed and model.built and threads.may_divide():
        c.site_enter(call_sites.site())
        variables.make_equal(model.variables)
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
