"""Losses that are written with TensorFlow's operations, while a tape records.

A tensor does not show whether it runs over the batch. So each place in the program is first seen on a whole
batch, and a shape that is another one on a slice is the batch's."""

from __future__ import annotations

import sys
from typing import Any

import tensorflow as tf

from _hvdshim import tf_bridge
from _hvdshim.native import SLICE, Divisor, Loss, c, ok, ref
from _hvdshim.state import job, replace

PASSING = (
    "_hvdshim.state",
    "tensorflow.python.autograph",
    "tensorflow.python.util",
    "keras.src.backend",
    "keras.src.ops",
    "keras.src.legacy.backend",
    "keras.src.utils.traceback_utils",
)
SUMS = (
    b"the loss has a hand-written sum over the batch, which is taken for a mean. That is right if it is "
    b"divided by a count of the same samples; if not, set loss_reduction = sum in [optimizer]"
)

_when_whole: dict[int, set[tuple[int, Any]]] = {}  # by place: the size of a batch, and the shape then
_total: list[bool] = []  # one of Keras's losses has added up over the whole batch
_warned: list[bool] = []


def is_watched() -> bool:
    ours = tf_bridge.may_need_gradients() and tf_bridge.is_live() and not job.in_backward
    return ours and c.policy.partition == SLICE


def place_in_program() -> int | None:
    """None for a call that a framework, or the adapter, makes for its own ends."""
    frame: Any = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    while (module := frame.f_globals.get("__name__", "")).startswith(PASSING):
        frame = frame.f_back
    if module.startswith(("tensorflow.", "keras.", "_hvdshim.")):
        return None
    return hash((frame.f_code.co_name, module, frame.f_lineno)) % 2**63


def runs_over_slice(values: Any, result: Any, kind: str) -> bool:
    dense = isinstance(values, tf.Tensor) and isinstance(result, tf.Tensor) and values.dtype.is_floating
    if not (dense and result.shape.rank == 0 and values.shape.rank and is_watched()):
        return False
    place, shape = place_in_program(), tuple(values.shape)
    # A loop in a graph may run once for each sample, and so not equally often on all ranks.
    if place is None or getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False):
        return False
    seen = _when_whole.setdefault(hash((place, kind)), set())
    size = job.batch.size
    if not job.divided:
        seen.add((size, shape))
        return False
    had_batch = any(whole[0] is None or (size and whole[0] % size == 0) for _, whole in seen)
    # A short last batch may have the shape of a slice.
    return had_batch and (shape[0] is None or seen.isdisjoint([(size, shape), (0, shape)]))


def reduce_mean(original: Any, input_tensor: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(input_tensor, *args, **kwargs)
    if not runs_over_slice(input_tensor, own, "mean"):
        return own
    return tf_bridge.combine_loss(own, False, tf.size(input_tensor), 0)


def reduce_sum(original: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(*args, **kwargs)
    values = args[0] if args else next(iter(kwargs.values()))
    if not _warned and c.policy.follows_losses and runs_over_slice(values, own, "sum"):
        _warned.append(True)
        c.replica_warn(SUMS)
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


def weight_as_sum(values: Any) -> Any:
    """The factor for the gradient of a loss that has a value for each sample."""

    def weigh(value: Any, rows: Any) -> list[float]:
        loss = Loss(True, True, int(rows), 0, c.policy.rank * (rows == job.batch.count), float(value), 1)
        ok(c.loss_combine(ref(loss)))
        return [loss.factor]

    rows = tf.shape(values)[0] if values.shape.rank != 0 else 0
    return tf_bridge.call(weigh, [tf.math.real(tf.reduce_sum(values)), rows], [(values.dtype, ())])[0]


def note_total() -> None:
    _total[:] = [True]


def forget_total() -> None:
    _total.clear()


def divide(original: Any, x: Any, y: Any, *args: Any, **kwargs: Any) -> Any:
    """A total stands for the whole batch, but `len(x)` counts one slice."""
    scalars = _total and isinstance(x, tf.Tensor) and x.shape.rank == 0 and x.dtype.is_floating
    if not (scalars and not len(getattr(y, "shape", ())) and is_watched() and (place := place_in_program())):
        return original(x, y, *args, **kwargs)

    def settle(given: Any) -> list[float]:
        own = float(given)
        asked = Divisor(place, own.is_integer() and c.is_slice_size(int(own)), 0, own, own)
        ok(c.loss_divide(ref(asked)))
        return [asked.divisor / own if own else 1]

    divisor = tf.convert_to_tensor(y, dtype_hint=x.dtype)
    return original(x, divisor * tf_bridge.call(settle, [divisor], [(x.dtype, ())])[0], *args, **kwargs)


def install() -> None:
    for owner in (tf, tf.math):
        replace(owner, "reduce_mean", reduce_mean)
        replace(owner, "reduce_sum", reduce_sum)
        replace(owner, "divide", divide)
    for owner, name in ((tf.nn, "l2_loss"), (tf, "norm")):
        replace(owner, name, reduce_sum)
    for owner, name in ((tf.Tensor, "__truediv__"), (tf.math, "divide_no_nan")):
        replace(owner, name, divide)
    replace(tf.nn, "compute_average_loss", average_loss)
