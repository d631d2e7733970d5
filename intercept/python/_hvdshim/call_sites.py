"""Finds the line of the program that a collective comes from, for consistency checks and messages."""

from __future__ import annotations

import functools
import sys
from types import FrameType

from _hvdshim.native import c, ok

OWN_FILES = "<hvdshim>"


def is_framework(file: str) -> bool:
    packages = ("torch",) if "torch" in sys.modules else ("tensorflow", "keras")
    folders = (f"{path}/" for name in packages for path in getattr(sys.modules.get(name), "__path__", ()))
    return file.startswith((OWN_FILES, "<frozen", "<replay>", *folders))


@functools.lru_cache(None)
def is_skipped(file: str) -> bool:
    return is_framework(file) or file.endswith("/contextlib.py")


def line() -> str:
    """The innermost line outside the adapter and the framework."""
    frame = sys._getframe(1)
    while frame.f_back and is_skipped(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


@functools.lru_cache(None)
def number(line: str) -> int:
    return ok(c.site_open(line.encode(errors="replace")))


def site() -> int:
    """The library's number for the calling line of the program."""
    return number(line())


def stack_digest() -> int:
    """Identifies the whole call stack, and is the same on every rank."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(OWN_FILES) and "/torch/_" not in file and "/tensorflow/python/" not in file:
            lines.append(frame.f_lineno)
        frame = frame.f_back
    return hash(tuple(lines)) % 2**63
