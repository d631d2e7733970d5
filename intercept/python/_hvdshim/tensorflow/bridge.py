"""How a step in TensorFlow reaches the library, eagerly or from inside a graph."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.saved_model import save_context

from _hvdshim import tf_data
from _hvdshim.native import Loss, c, ok, ref
from _hvdshim.state import job

_latest: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()  # by graph
using = tf_data.using
outside_graph = tf.init_scope
may_need_gradients = record.could_possibly_record


def is_live() -> bool:
    return job.is_here() and not save_context.in_save_context()


def in_order(make: Callable[[], Any]) -> list[Any]:
    """The ranks must make their calls in one order, and a graph has none by itself. `make` gives
    tensors or an operation."""
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies([_latest[graph]()] if graph in _latest else []):
        results: list[Any] = tf.nest.flatten(make())
    _latest[graph] = weakref.ref(getattr(results[0], "op", results[0]))
    return results


def call(function: Callable[..., Any], inputs: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """Runs `function` on arrays, which it must not change. `specs` has each result's type and shape."""
    types = [tf.as_dtype(dtype) for dtype, _ in specs]

    def run(*values: Any) -> list[Any]:
        results = function(*map(np.asarray, values))
        return [np.asarray(result, dtype.as_numpy_dtype) for result, dtype in zip(results, types)]

    with record.stop_recording():
        tensors = [value if isinstance(value, tf.Tensor) else tf.convert_to_tensor(value) for value in inputs]
        if tf.executing_eagerly():
            return [tf.constant(result) for result in run(*(tensor._numpy() for tensor in tensors))]
        results = in_order(lambda: tf.numpy_function(run, tensors, types))
    for result, (_, shape) in zip(results, specs):
        result.set_shape(shape)
    return results


def redirect(own: Any, value: Any, backward: Callable[[Any], Any]) -> Any:
    """`value`, whose gradient goes through `backward` to `own`."""

    def forward(_: Any, result: Any) -> tuple[Any, Callable[[Any], Any]]:
        return tf.identity(result), lambda gradient: (backward(tf.convert_to_tensor(gradient)), None)

    return tf.custom_gradient(forward)(own, value)


def enrol(variables: list[Any]) -> None:
    """Each tape names its variables itself."""


def as_written(function: Callable[..., Any]) -> Any:
    """AutoGraph does not look through our wrappers, and would have converted the program's function."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def combine_loss(own: Any, terms: Any, rows: Any) -> Any:
    has_gradient = may_need_gradients() or job.in_backward

    def combine(value: Any, count: Any, length: Any) -> tuple[float, float, float]:
        loss = Loss(has_gradient, job.loss_digest(int(length)), float(value), float(count))
        ok(c.loss_combine(ref(loss)))
        return loss.value, loss.factor, loss.factor * loss.root

    value, factor, rooted = call(combine, [own, terms, rows], [(own.dtype, ())] * 3)
    return redirect(own, value, lambda gradient: gradient * (rooted if job.for_samples else factor))
