"""Makes tf.function run without XLA. With plain batches, a divided step also gets a trace of its own, so that
no other graph contains a call into the library."""

from __future__ import annotations

import contextlib
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function

from _hvdshim.native import warn_once
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain, ranks_own_data
from _hvdshim.step_state import job
from _hvdshim.tensorflow import reducer
from _hvdshim.tensorflow.plain import data


def make_context(original: Any, *args: Any, **kwargs: Any) -> Any:
    context = original(*args, **kwargs)
    if not plain.draws_own():
        return context
    return context._replace(context=(context.context, "divided" if plain.divided else "own seeds"))


def create(original: Any, function: Any, python_function: Any, *args: Any, **kwargs: Any) -> None:
    """XLA cannot compile a call into Python. The frameworks' single operations have none, and keep XLA."""
    module = str(getattr(python_function, "__module__", ""))
    is_operation = module.startswith(("tensorflow.", "keras.src.backend.")) and not module.endswith("trainer")
    if kwargs.get("jit_compile") and not is_operation:
        kwargs["jit_compile"] = False
        warn_once("XLA (jit_compile) is turned off, because the ranks cannot exchange values inside it")
    original(function, python_function, *args, **kwargs)


def call(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if job.is_here() and tf.executing_eagerly():
        reducer.look_at_weights()
    if not job.is_here() or job.fitting:
        return original(function, *args, **kwargs)
    # When ranks have their own data, tracing sets `divided`. Restore it afterwards, as not all ranks trace.
    kept = plain.divided_for_now(plain.divided) if ranks_own_data() else contextlib.nullcontext()
    with data.using([*args, *kwargs.values()]), kept:
        return original(function, *args, **kwargs)


def install() -> None:
    replace(polymorphic_function.Function, "__init__", create)
    if not job.shards:
        replace(function_context, "make_function_context", make_context)
        replace(polymorphic_function.Function, "__call__", call)
