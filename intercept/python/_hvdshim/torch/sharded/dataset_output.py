"""What a data set prints or logs while a rank loads only its own samples.

Only rank 0's output and files are kept. So the library diverts such text, it travels with the batch, and each
rank then writes the text of all ranks, in the order of the samples.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import stat
import sys
import weakref
from typing import Any, Iterator

from _hvdshim.native import c

STDOUT, STDERR = 1, 2

_files: weakref.WeakSet[Any] = weakref.WeakSet()
_without_object: set[tuple[int, int]] = set()


def is_plain(file: Any) -> bool:
    """Whether its bytes reach a write-only descriptor unchanged, which those of gzip's text files do not."""
    with contextlib.suppress(ValueError):  # it is closed or detached
        binary = file.buffer if type(file) is io.TextIOWrapper else file
        raw = binary.raw if type(binary) is io.BufferedWriter else binary
        return type(raw) is io.FileIO and not raw.readable()
    return False


def is_regular(file: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    return False


def other_descriptors() -> set[tuple[int, int]]:
    """Those that write to a file for which we know no Python object, each with the file's inode."""
    known, found = set(), set()
    for file in tuple(_files):
        with contextlib.suppress(OSError, ValueError):
            known.add(file.fileno())
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - known:
        with contextlib.suppress(OSError):
            link, status = os.lstat(f"/proc/self/fd/{fd}"), os.fstat(fd)
            if stat.S_ISREG(status.st_mode) and link.st_mode & 0o600 == stat.S_IWUSR:
                found.add((fd, status.st_ino))
    return found


def find_files() -> None:
    """A data set may reach any open file. Searching all objects is slow, so it waits for a new descriptor."""
    if not other_descriptors() <= _without_object:
        buffered = (each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter))
        _files.update(file for file in buffered if is_plain(file) and is_regular(file))
        _without_object.update(other_descriptors())


def flush(in_worker: bool) -> list[int]:
    """Empties the buffers, so that later writes are the data set's. Returns the descriptors of text logs."""
    handlers = (reference() for reference in getattr(sys.modules.get("logging"), "_handlerList", ()))
    logs = []
    file: Any
    # A worker's copy of another file may have the parent's data in its buffer.
    others = () if in_worker else tuple(_files)
    for file in (sys.stdout, sys.__stdout__, *(getattr(each, "stream", None) for each in handlers), *others):
        # The file may be closed. Any other error is for the program's own flush to report.
        with contextlib.suppress(OSError, ValueError):
            if is_plain(file):
                file.flush()
                logs += [file.fileno()] if type(file) is io.TextIOWrapper else []
    return [fd for fd in set(logs) if fd != STDERR]


def name_of(fd: int) -> str:
    """A spawned worker has other descriptors than the main process, and stdout differs between the ranks."""
    return "" if fd == STDOUT else os.readlink(f"/proc/self/fd/{fd}")


def take(logs: list[int]) -> list[tuple[str, bytes]]:
    output = []
    for fd in logs:
        if (diverted := c.files_take_diverted(fd)) >= 0:
            with open(diverted, "rb") as file:
                file.seek(0)
                output.append((name_of(fd), file.read()))
    return output


@contextlib.contextmanager
def without_stderr() -> Iterator[None]:
    """Standard error is shown for every rank, so it is diverted only where a line would be repeated."""
    c.files_divert(STDERR)
    try:
        yield
    finally:
        take([STDERR])


def write(output: list[tuple[str, bytes]]) -> None:
    find_files()
    logs = {name_of(fd): fd for fd in flush(in_worker=False)}
    for name, text in output:
        with open(os.dup(logs[name]), "wb") if name in logs else open(name or os.devnull, "ab") as file:
            file.write(text)
