"""The line of the program that a collective comes from."""

from __future__ import annotations

import functools
import sys
from types import FrameType

from _hvdshim.native import c, ok

OWN_FILES = "<hvdshim>"

_numbers: dict[tuple[str, int], int] = {}
_is_skipped: dict[str, bool] = {}


def is_framework(file: str) -> bool:
    packages = ("torch",) if "torch" in sys.modules else ("tensorflow", "keras")
    folders = (f"{path}/" for name in packages for path in getattr(sys.modules.get(name), "__path__", ()))
    return file.startswith((OWN_FILES, "<frozen", "<replay>", *folders))


def calling_frame() -> FrameType:
    """The innermost one outside the adapter and the framework."""
    frame = sys._getframe(1)
    while frame.f_back:
        file = frame.f_code.co_filename
        skipped = _is_skipped.get(file)
        if skipped is None:
            skipped = _is_skipped[file] = is_framework(file) or file.endswith("/contextlib.py")
        if not skipped:
            break
        frame = frame.f_back
    return frame


def line() -> str:
    frame = calling_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def site() -> int:
    """The library's number for that line."""
    frame = calling_frame()
    key = frame.f_code.co_filename, frame.f_lineno
    found = _numbers.get(key)
    if found is None:
        found = _numbers[key] = number(f"{key[0]}:{key[1]}")
    return found


@functools.lru_cache(None)
def number(line: str) -> int:
    return ok(c.site_open(line.encode(errors="replace")))
