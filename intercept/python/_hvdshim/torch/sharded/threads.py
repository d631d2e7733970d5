"""Gathers the tensors that are handed to another thread or process, which cannot reach the other ranks."""

from __future__ import annotations

import functools
import threading
import types
from typing import Any

from _hvdshim import import_hooks
from _hvdshim.patching import replace
from _hvdshim.step_state import job
from _hvdshim.torch.sharded.context import now
from _hvdshim.torch.sharded.replay.guards import content_of, is_filled
from _hvdshim.torch.sharded.tensor import Sharded, mirror

DEPTH = 6


def mirror_all(value: Any, depth: int = DEPTH) -> None:
    """Searches only containers and functions. A library may pass on other objects on rank 0 alone."""
    kind = type(value)
    inner: Any = ()
    if kind is Sharded:
        mirror(value)
    elif issubclass(kind, (tuple, list, dict)):
        inner = value.values() if issubclass(kind, dict) else value
    elif kind is functools.partial:
        inner = (value.func, value.args, value.keywords)
    elif kind is types.FunctionType:
        inner = (value.__defaults__, *map(content_of, filter(is_filled, value.__closure__ or ())))
    for item in list(inner) if depth else ():
        mirror_all(item, depth - 1)


def hand_over(original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if now.has_sharded and job.speaks() and not job.nested:
        mirror_all((args, kwargs, [getattr(owner, name, None) for name in ("_target", "_args", "_kwargs")]))
    return original(owner, *args, **kwargs)


def watch(kind: str, method: str, module: Any) -> None:
    replace(getattr(module, kind), method, hand_over)


def install() -> None:
    watch("Thread", "start", threading)
    for module, kind, method in (
        ("queue", "Queue", "put"),
        ("concurrent.futures.thread", "ThreadPoolExecutor", "submit"),
        ("concurrent.futures.process", "ProcessPoolExecutor", "submit"),
        ("multiprocessing.process", "BaseProcess", "start"),
        ("multiprocessing.queues", "Queue", "put"),
        *(("multiprocessing.pool", "Pool", name) for name in ("apply_async", "_map_async", "imap")),
    ):
        import_hooks.after(module, functools.partial(watch, kind, method))
