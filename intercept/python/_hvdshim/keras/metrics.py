"""Keras's metrics with plain batches. An update counts all ranks' samples, so any rank can read a result."""

from __future__ import annotations

import weakref
from typing import Any

import keras
import numpy as np
from keras import ops
from keras.src.trainers.compile_utils import CompileMetrics, MetricsList

from _hvdshim.keras import collectives
from _hvdshim.keras.collectives import bridge, is_divided, is_own, rows_of, spec_of
from _hvdshim.native import SLICE, c
from _hvdshim.numpy_ops import arrays
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job

COUPLING = ("dice", "tversky", "circle")  # functions that mix the samples of a batch

_differed: weakref.WeakSet[Any] = weakref.WeakSet()


def is_per_sample(metric: Any, given: Any) -> bool:
    """Whether a metric's function treats each sample alone. Most reduce the last axis: a vector's batch."""
    function, axis = metric._fn, getattr(metric, "_fn_kwargs", {}).get("axis", -1)
    shapes = (item.shape for item in keras.tree.flatten(given) if hasattr(item, "shape"))
    shape: Any = max(shapes, key=len, default=())
    is_vector = len(shape) == 1 and (shape[0] is None or c.is_slice_size(shape[0]))
    along_batch = is_vector or (len(shape) > 1 and axis in (0, -len(shape)))
    return is_own(function) and getattr(function, "__name__", "") not in COUPLING and not along_batch


def is_additive(metric: Any, given: Any) -> bool:
    return is_own(type(metric).update_state) and (not hasattr(metric, "_fn") or is_per_sample(metric, given))


def are_parts(metric: Any, kind: Any, changes: list[Any], rows: float, sums: Any) -> bool:
    """Whether the ranks' updates cover only their slices. Equal updates may cover the whole batch already."""
    count = plain.batch.count or 1
    if kind is keras.metrics.Sum and not rows:  # a count of hits, or a sum of losses
        amount = float(changes[0])
        likely = metric in _differed or (amount.is_integer() and 1 < amount <= count)
    else:
        likely = bool(rows and rows % count == 0) if job.fitting else rows == count and kind is not None
    if arrays.allreduce(int(not likely)) == 0:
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
    total = arrays.allreduce(flat if arrays.has_weight() else np.zeros_like(flat))
    return list(np.split(total, np.cumsum([change.size for change in changes])))


def plain_kind(metric: Any) -> Any:
    """Mean or Sum if the metric inherits that class's `update_state` unchanged, and otherwise None."""
    kinds = (keras.metrics.Mean, keras.metrics.Sum)
    return next((kind for kind in kinds if type(metric).update_state is kind.update_state), None)


def rows_in(given: list[Any]) -> Any:
    dimensions = [len(getattr(item, "shape", ())) for item in given]
    if dimensions == [0, 0]:  # Keras weights a batch's loss by the batch's size
        return given[1]
    return rows_of(given[0]) if dimensions[0] else 0


def add_changes(original: Any, metric: Any, args: Any, kwargs: Any) -> Any:
    """Keras's own metrics are sums, so the ranks allreduce only what this update has added."""
    before = {id(variable): ops.copy(variable.value) for variable in metric.variables}
    with plain.divided_for_now(False):
        result = original(metric, *args, **kwargs)
    state, kind = metric.variables, plain_kind(metric)  # some variables are made in the first update
    given = [item for item in keras.tree.flatten((args, kwargs)) if item is not None]
    sums = [] if kind else [ops.sum(item) for item in given if ops.is_tensor(item)]

    def combine(length: Any, *values: Any) -> list[Any]:
        old, new, rest = values[: len(state)], values[len(state) : 2 * len(state)], values[2 * len(state) :]
        changes = [after.astype(np.float64) - start for start, after in zip(old, new)]
        totals = whole_change(metric, kind, changes, float(length), [float(value) for value in rest])
        if totals is None:
            return list(new)
        return [start + total.reshape(start.shape) for start, total in zip(old, totals)]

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
    args, kwargs = collectives.allgather((args, kwargs))
    with plain.divided_for_now(False), job.set_for_now(nested=True):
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
