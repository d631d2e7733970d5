"""What every wrapper of tf.GradientTape needs, with sharded tensors or plain batches."""

from __future__ import annotations

import sys
from typing import Any

import tensorflow as tf

from _hvdshim.native import c, ok
from _hvdshim.numpy_ops import variables
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job

INNER_USERS = ("tensorflow.python.ops", "tensorflow.python.eager")  # custom gradients and Jacobians


def variable_of(source: Any) -> Any:
    """The tf.Variable that `source` is, or that a Keras variable wraps. Otherwise None."""
    variable = source if isinstance(source, tf.Variable) else getattr(source, "_value", None)
    return variable if isinstance(variable, tf.Variable) else None


def register(sources: list[Any]) -> bool:
    """Gives all ranks rank 0's values of the variables not seen before. Returns whether any differed."""
    new = [source for source in sources if variables.is_new(variable_of(source))]
    for source in new if plain.is_sliced() else ():
        if isinstance(source, tf.Variable) and source.shape.rank:
            ok(c.check_trained(source.shape[0] or 0))
    with tf.init_scope():
        # A variable made in this trace has no value yet. Shared seeds will give it the same on all ranks.
        ready = [variable for variable in map(variable_of, new) if variable.is_initialized()]
        return bool(ready) and variables.make_equal(ready)


def differentiate(original: Any, tape: Any, *args: Any, **kwargs: Any) -> Any:
    if not job.is_here():
        return original(tape, *args, **kwargs)
    with job.set_for_now(in_backward=True):
        return original(tape, *args, **kwargs)


def is_inner() -> bool:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("_hvdshim", "tensorflow.python.autograph")):
        frame = frame.f_back
    return (job.in_backward and job.speaks()) or frame.f_globals.get("__name__", "").startswith(INNER_USERS)
