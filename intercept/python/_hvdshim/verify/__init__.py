"""Under `hvdshim verify`: hands the model to the library's recorder after each backward pass.

These modules find the model by themselves, and wrap the adapters from outside. So they see what the program
sees, and a fault of an adapter cannot hide from them.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from _hvdshim import import_hooks
from _hvdshim.native import c, ok
from _hvdshim.weak_tables import forgetting

WEIGHT, GRADIENT, BUFFER = range(3)

depth = 0  # how many backward passes are running; only the outermost is recorded
_names: dict[int, tuple[Any, bytes]] = {}
_uses: collections.Counter[str] = collections.Counter()


def is_reference() -> bool:
    """Whether this is the one-process run that the ranks are compared with, in which nothing is divided."""
    return bool(c.recorder_is_on()) and os.environ.get("_HVDSHIM_SIZE") == "1"


def name_of(tensor: Any, wanted: str) -> bytes:
    """A tensor keeps its first name. A repeated one is numbered, as two models may both have a "0.weight"."""
    if id(tensor) not in _names:
        _uses[wanted] += 1
        name = wanted if _uses[wanted] == 1 else f"{wanted} #{_uses[wanted]}"
        _names[id(tensor)] = forgetting(_names, tensor), name.encode(errors="replace")
    return _names[id(tensor)][1]


def differentiate(original: Any, *args: Any, **kwargs: Any) -> Any:
    global depth
    depth += 1
    try:
        return original(*args, **kwargs)
    finally:
        depth -= 1


@contextlib.contextmanager
def step() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # the program may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    c.recorder_begin()
    yield
    ok(c.recorder_end())


def install() -> None:
    """Must run after the adapters have set their import hooks, so that these wrappers are the outer ones."""

    def wrap(framework: Any) -> None:
        importlib.import_module(f"{__name__}.on_{framework.__name__}").install()

    import_hooks.after("torch", wrap)
    import_hooks.after("tensorflow", wrap)
