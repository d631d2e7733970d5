"""Losses that are written with TensorFlow's operations, while a tape records."""

from __future__ import annotations

import numbers
from typing import Any

import tensorflow as tf

from _hvdshim import tf_bridge, variables
from _hvdshim.native import DOUBT_COUPLING, DOUBT_FACTOR, DOUBT_SUM, SLICE, Divisor, Loss, c, ok, ref
from _hvdshim.state import call_site, job, replace
from _hvdshim.tf_places import calling_line, places

MOST_SUMS = 64  # a tape may never be asked for a gradient

_constants: set[tuple[int, int, Any]] = set()  # divisors, each with its line and its whole batch
_sums: list[Any] = []  # over this step's slice
_penalties: list[Any] = []  # sums over something else
_total: list[bool] = []  # one of Keras's losses has added up over the whole batch


def is_watched() -> bool:
    ours = tf_bridge.may_need_gradients() and tf_bridge.is_live() and not (job.in_backward or job.nested)
    # A loop in a graph may run once for each sample, and so not equally often on all ranks.
    in_loop = ours and getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False)
    return ours and not in_loop and c.policy.partition == SLICE


def is_scalar(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype.is_floating


def line_of(values: Any, result: Any) -> int | None:
    reduces = is_scalar(result) and isinstance(values, tf.Tensor) and values.shape.rank != 0
    return calling_line() if reduces and is_watched() else None


def reduce_mean(original: Any, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(input_tensor, *args, **kwargs)
    line = line_of(input_tensor, own)
    if not (line and places[line, "mean"].has_slice(input_tensor)):
        return own
    return tf_bridge.combine_loss(own, False, tf.size(input_tensor), 0)


def reduce_sum(original: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(*args, **kwargs)
    values: Any = args[0] if args else kwargs.get("input_tensor", kwargs.get("t"))
    if c.policy.follows_losses and (line := line_of(values, own)):
        place = places[line, "sum"]
        is_weight = not place.shapes and any(values.shape == known.shape for known in variables.known())
        kind = _sums if place.has_slice(values) and not is_weight else _penalties
        kind[:] = [*kind[-MOST_SUMS:], own]
        if _sums or place.is_per_sample():
            c.doubt_loss(DOUBT_SUM)
    return own


def norm(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(tensor, *args, **kwargs)
    if (line := line_of(tensor, own)) and places[line, "norm"].has_slice(tensor):
        c.doubt_loss(DOUBT_COUPLING)
    return own


def average_loss(
    original: Any, per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None
) -> Any:
    """It divides by the size that the program gives, which tf.distribute defines as the whole batch's."""
    own = original(per_example_loss, sample_weight, global_batch_size)
    if not (job.divided and tf_bridge.is_live()):
        return own
    rows = tf.shape(per_example_loss)[0]
    if global_batch_size is None:
        return tf_bridge.combine_loss(own, False, rows, rows)
    size = tf.cast(global_batch_size, own.dtype)
    share = tf.cast(rows, own.dtype) / size  # 1 if the program has counted its slice
    mean = tf_bridge.combine_loss(own / share, False, rows, rows)
    (whole_rows,) = tf_bridge.call(
        lambda count: [job.batch.size if c.policy.partition == SLICE else count], [rows], [(own.dtype, ())]
    )
    return mean * tf.where(share == 1, share, whole_rows / size)


def weight_of(target: Any) -> Any:
    """A tape adds up a target that is no scalar. With a value for each sample, that sums the batch."""
    if target.shape.rank == 0 or not places[call_site(), "target"].has_slice(target):
        return 1

    def weigh(value: Any) -> list[float]:
        loss = Loss(True, True, 0, 0, c.policy.rank, float(value), 1)
        ok(c.loss_combine(ref(loss)))
        return [loss.factor]

    return tf_bridge.call(weigh, [tf.math.real(tf.reduce_sum(target))], [(target.dtype, ())])[0]


def note_total() -> None:
    _total[:] = [True]


def note_gradient() -> None:
    _sums.clear()
    _penalties.clear()
    _total.clear()


def is_sum(value: Any) -> bool:
    return any(value is other for other in _sums)


def whole_divisor(line: int, divisor: Any, dtype: Any) -> Any:
    """A total stands for the whole batch, but `len(x)` counts one slice."""

    def settle(given: Any) -> list[float]:
        own = float(given)
        asked = Divisor(line, False, True, 0, own, own)
        ok(c.loss_divide(ref(asked)))
        return [asked.divisor - own]

    divisor = tf.convert_to_tensor(divisor, dtype_hint=dtype)
    return divisor + tf_bridge.call(settle, [divisor], [(dtype, ())])[0]


def check_divisor(line: int, divisor: Any) -> None:
    value = tf.get_static_value(divisor) if isinstance(divisor, tf.Tensor) else divisor
    if not isinstance(value, numbers.Real):
        return
    seen = [(line, job.batch.size, value), (line, 0, value)]
    if not job.divided and float(value).is_integer():
        _constants.add(seen[0])
    elif job.divided and value == job.batch.count and _constants.isdisjoint(seen):
        c.doubt_loss(DOUBT_FACTOR)


def divide(original: Any, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
    scalars = is_scalar(x) and not len(getattr(y, "shape", None) or ())
    if scalars and is_watched() and (line := calling_line(within_line=True)):
        if is_sum(x) and is_sum(y):  # the ratio of the ranks' means is that of their sums
            x, y = (tf_bridge.combine_loss(own, False, 1, 0) for own in (x, y))
        elif _total and not is_sum(x):
            y = whole_divisor(line, y, x.dtype)
        elif not _sums or any(x is other for other in _penalties):
            check_divisor(line, y)
    return original(x, y, *args, **kwargs)


def install() -> None:
    for owner in (tf, tf.math):
        replace(owner, "reduce_mean", reduce_mean)
        replace(owner, "reduce_sum", reduce_sum)
        replace(owner, "divide", divide)
        replace(owner, "truediv", divide)
    replace(tf.math, "divide_no_nan", divide)
    replace(tf.Tensor, "__truediv__", divide)
    replace(tf.nn, "l2_loss", reduce_sum)
    replace(tf, "norm", norm)
    replace(tf.nn, "compute_average_loss", average_loss)
