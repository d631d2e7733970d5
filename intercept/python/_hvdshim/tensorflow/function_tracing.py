"""tf.function runs without XLA. With plain batches, a divided step gets a trace of its own, so that no other
graph holds a call into the library."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function

from _hvdshim import tf_data, tf_gradients
from _hvdshim.native import RESEED, c
from _hvdshim.state import job, replace, warn_once


def make_context(original: Any, *args: Any, **kwargs: Any) -> Any:
    context = original(*args, **kwargs)
    if not job.draws_own():
        return context
    return context._replace(context=(context.context, "divided" if job.divided else "own seeds"))


def create(original: Any, function: Any, python_function: Any, *args: Any, **kwargs: Any) -> None:
    """XLA cannot compile a call into Python. The frameworks' single operations that need it have none."""
    module = str(getattr(python_function, "__module__", ""))
    is_operation = module.startswith(("tensorflow.", "keras.src.backend.")) and not module.endswith("trainer")
    if kwargs.get("jit_compile") and not is_operation:
        kwargs["jit_compile"] = False
        warn_once("XLA (jit_compile) is turned off, because the ranks cannot exchange values inside it")
    original(function, python_function, *args, **kwargs)


def call(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if job.is_here() and tf.executing_eagerly():
        tf_gradients.look_at_weights()
    if not job.is_here() or job.fitting:
        return original(function, *args, **kwargs)
    # With data of its own, a trace finds out whether it trains. That must leave no mark: not all ranks trace.
    kept = {"divided": job.divided} if c.policy.partition >= RESEED else {}
    with tf_data.using([*args, *kwargs.values()]), job.set_for_now(**kept):
        return original(function, *args, **kwargs)


def install() -> None:
    replace(polymorphic_function.Function, "__init__", create)
    if not job.shards:
        replace(function_context, "make_function_context", make_context)
        replace(polymorphic_function.Function, "__call__", call)
