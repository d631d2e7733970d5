"""torch.compile. Dynamo must not see a sharded tensor, so it compiles the replays of modules instead."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch
from torch import nn

from _hvdshim import import_hooks
from _hvdshim.patching import replace
from _hvdshim.step_state import job
from _hvdshim.torch.sharded.context import now

WRAPPERS = ("_hvdshim", "torch._dynamo.eval_frame")


def with_compiler(function: Callable[..., Any], compiler: Callable[[Any], Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not job.is_here():
            return function(*args, **kwargs)
        before, now.compiler = now.compiler, compiler
        if now.recorder is not None:
            now.recorder.compiler = compiler
        try:
            return function(*args, **kwargs)
        finally:
            now.compiler = before

    return call


def compile_replays(original: Any, model: Any = None, **options: Any) -> Any:
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals.get("__name__", "").startswith(WRAPPERS):
        caller = caller.f_back
    # PyTorch's own calls stay as they are, because some of its operators work only when compiled.
    is_internal = caller.f_globals.get("__name__", "").startswith("torch.")
    if options.get("disable") or (is_internal and caller.f_globals is not vars(nn.modules.module)):
        return original(model, **options)
    if model is None:
        return lambda function: compile_replays(original, function, **options)
    options.pop("fullgraph", None)  # collectives must be able to leave the graph
    compiler = functools.partial(original, **options)
    if isinstance(model, nn.Module):
        return compiler(model)
    return functools.wraps(model)(with_compiler(model, compiler))


def initialize(original: Any, compiled: Any) -> None:
    """Redirects the OptimizedModule that torch.compile returns for a module, and any copy of it."""
    original(compiled)
    if not job.nested and type(compiled.dynamo_ctx).__name__ == "OptimizeContext":
        vars(compiled)["forward"] = with_compiler(compiled._orig_mod, compiled.dynamo_ctx)


def install() -> None:
    replace(torch, "compile", compile_replays)
    import_hooks.after(
        "torch._dynamo", lambda dynamo: replace(dynamo.eval_frame.OptimizedModule, "_initialize", initialize)
    )
