"""TensorFlow, and Keras on it: records the variables that a tape is asked for, and their gradients."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.saved_model import save_context

from _hvdshim import tf_tape
from _hvdshim.native import Array, c, ref
from _hvdshim.state import forgetting, job, replace
from _hvdshim.verify import GRADIENT, WEIGHT, step, unique

TYPES = {
    "float16": b"f16",
    "bfloat16": b"bf16",
    "float32": b"f32",
    "float64": b"f64",
    "complex64": b"complex f32",
    "complex128": b"complex f64",
}

_names: dict[int, tuple[weakref.ref[Any], bytes]] = {}
_depth = 0


def variable_of(source: Any) -> Any:
    variable = tf_tape.variable_of(source)
    return variable if variable is not None and variable.dtype.name in TYPES else None


def name_of(source: Any) -> bytes:
    variable = variable_of(source)
    if id(variable) not in _names:
        name = getattr(source, "path", None) or variable.name.partition(":")[0]
        _names[id(variable)] = forgetting(_names, variable), unique(name)
    return _names[id(variable)][1]


def record_pairs(pairs: list[tuple[Any, Any]]) -> None:
    labels, values = [], []
    for source, gradient in pairs:
        for kind, value in ((WEIGHT, variable_of(source)), (GRADIENT, gradient)):
            if value is not None:
                labels.append((name_of(source), kind))
                values.append(tf.convert_to_tensor(value))

    def hand_over(*arrays: Any) -> Any:
        with step():
            for (name, kind), given in zip(labels, arrays):
                array = np.ascontiguousarray(given)
                described = Array(array.ctypes.data, array.size, c.type_named(TYPES[array.dtype.name]))
                c.recorder_add(name, kind, ref(described))
        return np.bool_(True)

    if tf.executing_eagerly():
        hand_over(*values)
    else:  # it has side effects, so a tf.function runs it, and in the program's order
        tf.numpy_function(hand_over, values, tf.bool)


def gradient(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    global _depth
    is_step = job.is_here() and not (_depth or tf_tape.is_inner()) and not save_context.in_save_context()
    _depth += 1
    try:
        result = original(tape, target, sources, *args, **kwargs)
    finally:
        _depth -= 1
    pairs = [
        pair
        for pair in zip(tf.nest.flatten(sources), tf.nest.flatten(result))
        if variable_of(pair[0]) is not None
    ]
    if is_step and pairs:
        with record.stop_recording():
            record_pairs(pairs)
    return result


def install() -> None:
    replace(tf.GradientTape, "gradient", gradient)
