"""Shares the clock. A program may log, save or stop by the time, so its main thread reads rank 0's clock."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import sys
import time
from typing import Any, Callable

from _hvdshim import call_sites, import_hooks
from _hvdshim.native import c, ok, ref
from _hvdshim.step_state import job

CLOCKS = ("time", "monotonic", "perf_counter", "process_time")
STANDARD_LIBRARY = os.path.dirname(os.__file__)

# Set by an adapter that needs the ranks in lockstep. The function is told whether the program's own code is
# reading the clock, and returns whether the ranks have joined the job.
have_met: Callable[[bool], bool] | None = None


@functools.lru_cache(None)
def is_installed(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file


@functools.lru_cache(None)
def keeps_own_time(file: str) -> bool:
    """The standard library and the framework read the clock often, for their own rank's timeouts and logs."""
    is_standard = file.startswith(STANDARD_LIBRARY) and not is_installed(file)
    return is_standard or call_sites.is_framework(file)


def is_shared() -> bool:
    """Whether the caller of the calling function is to get rank 0's time."""
    if have_met is None or job.nested or job.in_backward or not job.is_here():
        return False
    file = (sys._getframe(1).f_back or sys._getframe(1)).f_code.co_filename
    return not keeps_own_time(file) and have_met(not is_installed(file))


def of_rank_0(nanoseconds: int) -> int:
    value = ctypes.c_int64(nanoseconds)
    ok(c.readings_clock(ref(value), call_sites.site()))
    return value.value


class Clock:
    """Replaces a function of `time`. A plain function would become a method in a class that stores it."""

    def __init__(self, original: Callable[[], Any], in_nanoseconds: Callable[[], int]) -> None:
        functools.update_wrapper(self, original)
        self.original, self.in_nanoseconds = original, in_nanoseconds

    def __call__(self) -> Any:
        if not is_shared():
            return self.original()
        nanoseconds = of_rank_0(self.in_nanoseconds())
        return nanoseconds if self.original is self.in_nanoseconds else nanoseconds / 1e9

    def __reduce__(self) -> str:
        return self.original.__name__


def share_datetime(module: Any) -> None:
    kind, nanoseconds = module.datetime, time.time_ns.original  # type: ignore[attr-defined]
    methods = gc.get_referents(vars(kind))[0]  # the type is immutable, but its dictionary is not
    own_now, own_utcnow = methods["now"], methods["utcnow"]

    def now(cls: Any, tz: Any = None) -> Any:
        if not is_shared():
            return own_now.__get__(None, cls)(tz)
        return cls.fromtimestamp(of_rank_0(nanoseconds()) / 1e9, tz)

    def utcnow(cls: Any) -> Any:
        if not is_shared():
            return own_utcnow.__get__(None, cls)()
        return cls.fromtimestamp(of_rank_0(nanoseconds()) / 1e9, module.timezone.utc).replace(tzinfo=None)

    methods.update(now=classmethod(now), utcnow=classmethod(utcnow))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def install() -> None:
    """Must run before the script, which may import these functions by name."""
    for name in CLOCKS:
        in_nanoseconds = getattr(time, f"{name}_ns")
        setattr(time, name, Clock(getattr(time, name), in_nanoseconds))
        setattr(time, f"{name}_ns", Clock(in_nanoseconds, in_nanoseconds))
    import_hooks.after("datetime", share_datetime)
