"""Tells the rank's view of the file system (shim/distribute/files/) what only Python knows."""

from __future__ import annotations

import _imp
import contextlib
import copy
import ctypes
import os
from typing import Any, Iterator

from _hvdshim import import_hooks
from _hvdshim.native import PATH_MAX, c


def loadable(path: Any) -> Any:
    """The real path of a library. The dynamic loader bypasses libc, and would miss a rank's private file."""
    buffer = ctypes.create_string_buffer(PATH_MAX)
    found = isinstance(path, (str, os.PathLike)) and c.loadable(os.fsencode(path), buffer)
    return os.fsdecode(buffer.value) if found else path


def redirect_libraries() -> None:
    create_dynamic, dlopen = _imp.create_dynamic, ctypes._dlopen  # type: ignore[attr-defined]

    def create(spec: Any, *rest: Any) -> Any:
        origin = loadable(spec.origin)
        if origin != spec.origin:
            spec = copy.copy(spec)
            spec.origin = origin
        return create_dynamic(spec, *rest)

    _imp.create_dynamic = create
    ctypes._dlopen = lambda path, *rest: dlopen(loadable(path), *rest)  # type: ignore[attr-defined]


def mark_workers(process: Any) -> None:
    bootstrap = process.BaseProcess._bootstrap

    def bootstrap_worker(*args: Any, **kwargs: Any) -> Any:
        c.files_become_worker()
        return bootstrap(*args, **kwargs)

    process.BaseProcess._bootstrap = bootstrap_worker


@contextlib.contextmanager
def aside() -> Iterator[None]:
    c.files_aside(1)
    try:
        yield
    finally:
        c.files_aside(-1)


def set_tracebacks_aside(traceback: Any) -> None:
    """One rank may fail alone. Its traceback must not wait for rank 0 to read the same source files."""
    for kind, name in ((traceback.TracebackException, "__init__"), (traceback.StackSummary, "format")):
        setattr(kind, name, aside()(getattr(kind, name)))  # a context manager is also a decorator


def install(has_layer: bool) -> None:
    # A pool hands its tasks to other workers on each rank, so a worker must not wait for its counterpart.
    import_hooks.after("multiprocessing.process", mark_workers)
    import_hooks.after("traceback", set_tracebacks_aside)
    if has_layer:
        redirect_libraries()
