"""What holds for every Python process of a rank, whether it trains or not."""

from __future__ import annotations

import _imp
import contextlib
import copy
import ctypes
import os
import sys
from typing import Any

from _hvdshim import clock, imports, prompts, randomness, verify
from _hvdshim.native import PATH_MAX, c, refuse, refuse_distributed, why_too_old


def loadable(path: Any) -> Any:
    """The dynamic loader opens files behind libc's back, so it would miss one that only this rank has."""
    found = isinstance(path, (str, os.PathLike)) and c.loadable(
        os.fsencode(path), buffer := ctypes.create_string_buffer(PATH_MAX)
    )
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


def show_only_errors(logging: Any) -> None:
    emit = logging.StreamHandler.emit

    def emit_errors(handler: Any, record: Any) -> None:
        if record.levelno >= logging.ERROR or handler.stream not in (sys.stderr, sys.__stderr__):
            emit(handler, record)
        else:
            with contextlib.suppress(Exception):
                record.getMessage()  # rank 0 formats it, and may gather a tensor for that

    logging.StreamHandler.emit = emit_errors


def hide_warnings(warnings: Any) -> None:
    show = warnings._showwarnmsg_impl

    def hide(message: Any) -> None:
        if message.file is not None:
            show(message)

    # Python 3.14 looks this up in the module that has the warnings' state.
    getattr(warnings, "_wm", warnings)._showwarnmsg_impl = hide


def refuse_horovod() -> None:
    refuse_distributed("uses Horovod")


def withhold_mpi() -> None:
    # Not a stop, because Lightning imports it only to see whether it can.
    raise ImportError(f"hvdshim: {c.why_not_mpi().decode()}")


def adapt_torch(torch: Any) -> None:
    if why := why_too_old("torch", torch.__version__):
        refuse(why)
    if verify.is_reference():
        from _hvdshim.verify import on_torch

        on_torch.attach_alone()
        return
    from _hvdshim import adapter

    adapter.install()


def adapt(framework: Any) -> None:
    from _hvdshim import frameworks

    is_keras_on_torch = framework.__name__ == "keras" and framework.backend.backend() == "torch"
    if not (is_keras_on_torch and verify.is_reference()):
        frameworks.ADAPTERS[framework.__name__](framework)


def start(key: int, rank: int) -> None:
    randomness.share_seeds(key)
    clock.install()
    prompts.install()
    imports.before("horovod", refuse_horovod)
    imports.before("mpi4py.MPI", withhold_mpi)
    imports.after("torch", adapt_torch)
    for name in ("tensorflow", "keras", "tf_keras", "jax"):
        imports.after(name, adapt)
    if c.recorder_is_on():
        verify.install()
    if rank or c.recorder_is_on():
        redirect_libraries()
    if rank:
        imports.after("logging", show_only_errors)
        imports.after("warnings", hide_warnings)
