"""The rank's start and end. The first process to import a framework is the rank, until it exits."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Callable

from _hvdshim import threads
from _hvdshim.native import SLICE, c, ok, refuse, warn_once
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job

weight_digests: list[Callable[[], int]] = []  # one for each framework


def explain(error: BaseException) -> None:
    if isinstance(error, Exception) and plain.is_sliced() and not plain.divided_passes:
        warn_once(
            "the error was in the first step on a slice of the batch. If the program takes the batch's size "
            "from a constant, or carries a state over from a whole batch, set partition = alternate in [data]"
        )


def leave() -> None:
    if not job.thread:
        return
    error = getattr(sys, "last_value", None)
    if error is not None:
        explain(error)
    if error is not None or threads.is_lent():
        c.distribute_refuse(None)
    job.thread = None
    ok(c.session_resign(sum(digest() for digest in weight_digests) % 2**64))


def is_worker() -> bool:
    """A `multiprocessing` worker cannot be the rank, since its tasks may differ between the ranks."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and (module.parent_process() or hasattr(module.current_process(), "_inheriting")))


def settings_shard() -> bool:
    """Adasum needs each rank's own step, and so has plain batches even under `slice`."""
    return bool(c.policy.partition == SLICE and not c.policy.adasum)


def join_sharded() -> None:
    """Joining brings rank 0's settings, which may need other modules than this rank has installed."""
    ok(c.distribute_join())
    if not settings_shard():
        refuse(
            "the ranks' settings differ in partition in [data], or in op in [optimizer]; give all the same"
        )


def claim(framework: str) -> None:
    """Makes this process the rank, unless another process is."""
    if not job.thread and not is_worker() and ok(c.session_claim(framework.encode())):
        job.thread = threading.main_thread().ident
        job.is_whole = bool(c.whole_from_the_start())
        os.register_at_fork(after_in_child=lambda: setattr(job, "thread", None))
    if job.thread:
        job.shards = settings_shard()
    # Child processes may be started with a copy of os.environ.
    os.environ.update(_HVDSHIM_CLAIMED="1", _HVDSHIM_WHOLE=c.whole_address().decode())
    # Registered again for each framework, so that `leave` runs before that framework's own clean-up.
    atexit.register(leave)
