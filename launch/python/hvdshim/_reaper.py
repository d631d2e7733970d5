"""Ends all that a process has started, even what has detached itself, as MPI's daemon does."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

GRACE_SECONDS = 5
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def exit_status(code: int) -> int:
    """As a shell gives it."""
    return code if code >= 0 else 128 - code


def end_descendants() -> None:
    """SIGTERM comes first, which leaves the ranks' keepers time to remove their scratch folders."""
    adopt_orphans()
    deadline = time.monotonic() + GRACE_SECONDS
    asked: set[int] = set()
    while _reap():
        late = time.monotonic() > deadline
        for child in _children():
            if late or child not in asked:
                asked.add(child)
                with contextlib.suppress(OSError):
                    os.kill(child, signal.SIGKILL if late else signal.SIGTERM)
        time.sleep(0.05)


def _reap() -> bool:
    """Whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            if int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found
