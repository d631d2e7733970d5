"""Metrics: an update counts the samples of all ranks, so that a result can be read anywhere."""

from __future__ import annotations

import weakref
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.trainers.compile_utils import CompileMetrics, MetricsList

from _hvdshim import arrays, keras_ranks
from _hvdshim.keras_ranks import bridge, is_divided, is_own, rows_of, spec_of
from _hvdshim.native import SLICE, c
from _hvdshim.state import job, replace

_differed: weakref.WeakSet[Any] = weakref.WeakSet()


def is_additive(metric: Any, given: Any) -> bool:
    update_state = type(metric).update_state
    return is_own(update_state) and (
        not hasattr(metric, "_fn") or keras_ranks.is_per_sample(metric._fn, metric, given)
    )


def are_parts(metric: Any, kind: Any, changes: list[Any], rows: float, sums: Any) -> bool:
    """Whether the ranks' updates are for their slices. Equal ones may each be the whole batch's already."""
    count = job.batch.count or 1
    if kind is keras.metrics.Sum and not rows:  # of hits, or of a loss
        amount = float(changes[0])
        likely = metric in _differed or (amount.is_integer() and 1 < amount <= count)
    else:
        likely = bool(rows and rows % count == 0) if job.fitting else rows == count and kind is not None
    if arrays.add_up(int(not likely)) == 0:
        return True
    if arrays.are_alike(sums, *changes):
        return False
    _differed.add(metric)
    return True


def whole_change(metric: Any, kind: Any, changes: list[Any], rows: float, sums: Any) -> list[Any] | None:
    if c.policy.partition == SLICE:
        if not are_parts(metric, kind, changes, rows, sums):
            return None
        if not rows and kind is keras.metrics.Mean:
            return arrays.average(changes)
    flat = np.concatenate([change.ravel() for change in changes])
    total = arrays.add_up(flat if arrays.has_weight() else np.zeros_like(flat))
    return list(np.split(total, np.cumsum([change.size for change in changes])))


def plain_kind(metric: Any) -> Any:
    """Mean or Sum, for one that takes values as they are."""
    kinds = (keras.metrics.Mean, keras.metrics.Sum)
    return next((kind for kind in kinds if type(metric).update_state is kind.update_state), None)


def rows_in(given: list[Any]) -> Any:
    dimensions = [len(getattr(item, "shape", ())) for item in given]
    if dimensions == [0, 0]:  # Keras gives a batch's loss the weight of its size
        return given[1]
    return rows_of(given[0]) if dimensions[0] else 0


def add_changes(original: Any, metric: Any, args: Any, kwargs: Any) -> Any:
    """Keras's own metrics are sums, so the ranks exchange only what they have added."""
    before = {id(variable): ops.copy(variable.value) for variable in metric.variables}
    with job.set_for_now(divided=False):
        result = original(metric, *args, **kwargs)
    state, kind = metric.variables, plain_kind(metric)  # some variables are made in the first update
    given = [item for item in keras.tree.flatten((args, kwargs)) if item is not None]
    sums = [] if kind else [ops.sum(item) for item in given if ops.is_tensor(item)]

    def combine(length: Any, *values: Any) -> list[Any]:
        old, new, rest = values[: len(state)], values[len(state) : 2 * len(state)], values[2 * len(state) :]
        changes = [after.astype(np.float64) - start for start, after in zip(old, new)]
        totals = whole_change(metric, kind, changes, float(length), [float(value) for value in rest])
        return (
            list(new)
            if totals is None
            else [start + total.reshape(start.shape) for start, total in zip(old, totals)]
        )

    after = [ops.convert_to_tensor(variable.value) for variable in state]
    old = [before[id(v)] if id(v) in before else ops.zeros_like(new) for v, new in zip(state, after)]
    settled = bridge.call(combine, [rows_in(given), *old, *after, *sums], list(map(spec_of, after)))
    for variable, value in zip(state, settled):
        variable.assign(value)
    return result


def update(original: Any, metric: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_own(original):
        original = bridge.as_written(original)
    if not is_divided() or isinstance(metric, (CompileMetrics, MetricsList)):
        return original(metric, *args, **kwargs)
    if is_additive(metric, (args, kwargs)):
        return add_changes(original, metric, args, kwargs)
    args, kwargs = keras_ranks.widen((args, kwargs))
    with job.set_for_now(divided=False, nested=True):
        return original(metric, *args, **kwargs)


def watch(kind: Any) -> None:
    if "update_state" in vars(kind):
        replace(kind, "update_state", update)
    for subclass in kind.__subclasses__():
        watch(subclass)


def install() -> None:
    def watch_new(kind: Any, /, **options: Any) -> None:
        super(keras.Metric, kind).__init_subclass__(**options)
        watch(kind)

    watch(keras.Metric)
    keras.Metric.__init_subclass__ = classmethod(watch_new)
