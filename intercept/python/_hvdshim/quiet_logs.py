"""Keeps ranks other than 0 from repeating rank 0's warnings and log records. Their errors still show."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from _hvdshim import import_hooks
from _hvdshim.step_state import job


def show_only_errors(logging: Any) -> None:
    emit = logging.StreamHandler.emit

    def emit_errors(handler: Any, record: Any) -> None:
        is_shown = record.levelno >= logging.ERROR or job.loads_own_samples
        if is_shown or handler.stream not in (sys.stderr, sys.__stderr__):
            emit(handler, record)
        else:
            with contextlib.suppress(Exception):
                record.getMessage()  # rank 0 formats the record, which may gather a tensor

    logging.StreamHandler.emit = emit_errors


def hide_warnings(warnings: Any) -> None:
    show = warnings._showwarnmsg_impl

    def hide(message: Any) -> None:
        if message.file is not None:
            show(message)

    # Python 3.14 looks this up in the module that has the warnings' state.
    getattr(warnings, "_wm", warnings)._showwarnmsg_impl = hide


def install() -> None:
    import_hooks.after("logging", show_only_errors)
    import_hooks.after("warnings", hide_warnings)
