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

from _hvdshim import imports
from _hvdshim.native import c, ok

WEIGHT, GRADIENT, BUFFER = range(3)

_uses: collections.Counter[str] = collections.Counter()


def is_reference() -> bool:
    """Whether this is the run that the ranks are compared with. Nothing in it may be divided."""
    return bool(c.recorder_is_on()) and os.environ.get("_HVDSHIM_SIZE") == "1"


def unique(name: str) -> bytes:
    """Two models may both have a "0.weight"."""
    _uses[name] += 1
    return (name if _uses[name] == 1 else f"{name} #{_uses[name]}").encode(errors="replace")


@contextlib.contextmanager
def step() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):  # the program may have closed or replaced it
            stream.flush()  # type: ignore[union-attr]
    c.recorder_begin()
    yield
    ok(c.recorder_end())


def install() -> None:
    """After the adapters have asked for the same modules, so that these wrappers are the outer ones."""

    def wrap(framework: Any) -> None:
        importlib.import_module(f"{__name__}.on_{framework.__name__}").install()

    imports.after("torch", wrap)
    imports.after("tensorflow", wrap)
