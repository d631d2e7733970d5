"""The first process to import a framework is the rank. It parts from the others at exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Callable

from _hvdshim.native import SLICE, c, ok, refuse
from _hvdshim.state import job, warn_once

weight_digests: list[Callable[[], int]] = []  # one for each framework


def explain(error: BaseException) -> None:
    if (
        isinstance(error, Exception)
        and job.divided
        and not job.divided_passes
        and c.policy.partition == SLICE
    ):
        warn_once(
            "the error was in the first step on a slice of the batch. If the program takes the batch's "
            "size from "
            "a constant, or carries a state over from a whole batch, set partition = alternate in [data]"
        )


def leave() -> None:
    if not job.thread:
        return
    error = getattr(sys, "last_value", None)
    if error is not None:
        explain(error)
        c.replica_refuse(None)
    job.thread = None
    ok(c.session_resign(sum(digest() for digest in weight_digests) % 2**64))


def claim(framework: str) -> bool:
    """Whether this process is the rank."""
    if not job.thread and ok(c.session_claim(framework.encode())):
        job.thread = threading.main_thread().ident
        os.register_at_fork(after_in_child=lambda: setattr(job, "thread", None))
    os.environ["_HVDSHIM_CLAIMED"] = "1"  # for children that are given a copy of os.environ
    # Again for each framework, so that it runs before that one's own clean-up.
    atexit.register(leave)
    return bool(job.thread)


def insist_on_main_thread() -> None:
    if not job.is_here():
        refuse(
            "the program trains in a child process or another thread, which cannot be followed; only the "
            "main thread of the first process that imports a framework is a rank"
        )
