"""For `verify` on TensorFlow and Keras: records the variables that a tape is asked for, with gradients."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record
from tensorflow.python.saved_model import save_context

from _hvdshim import verify
from _hvdshim.native import c
from _hvdshim.numpy_ops.arrays import describe
from _hvdshim.patching import replace
from _hvdshim.step_state import job
from _hvdshim.tensorflow import tape_helpers
from _hvdshim.verify import GRADIENT, WEIGHT, differentiate, name_of, step

TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


def variable_of(source: Any) -> Any:
    variable = tape_helpers.variable_of(source)
    return variable if variable is not None and variable.dtype.name in TYPES else None


def record_pairs(pairs: list[tuple[Any, Any]]) -> None:
    labels, values = [], []
    for source, gradient in pairs:
        variable = variable_of(source)
        name = name_of(variable, getattr(source, "path", None) or variable.name.partition(":")[0])
        for kind, value in ((WEIGHT, variable), (GRADIENT, gradient)):
            if value is not None:
                labels.append((name, kind))
                values.append(tf.convert_to_tensor(value))

    def hand_over(*arrays: Any) -> Any:
        with step():
            for (name, kind), given in zip(labels, arrays):
                array = np.ascontiguousarray(given)
                c.recorder_add(name, kind, describe(array))
        return np.bool_(True)

    if tf.executing_eagerly():
        hand_over(*values)
    else:  # numpy_function is stateful, so a tf.function runs it, in program order
        tf.numpy_function(hand_over, values, tf.bool)


def gradient(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    is_step = (
        job.is_here() and not (verify.depth or tape_helpers.is_inner()) and not save_context.in_save_context()
    )
    result = differentiate(original, tape, target, sources, *args, **kwargs)
    found = zip(tf.nest.flatten(sources), tf.nest.flatten(result))
    pairs = [pair for pair in found if variable_of(pair[0]) is not None]
    if is_step and pairs:
        with record.stop_recording():
            record_pairs(pairs)
    return result


def install() -> None:
    replace(tf.GradientTape, "gradient", gradient)
