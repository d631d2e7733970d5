"""Decides which thread speaks for the rank, that is, may call collectives.

At first the main thread does. While it waits for one other thread with no timeout, the two run in sequence
like a single thread, so the other thread may take over. Concurrent threads interleave differently on each
rank. If such a thread or a child process trains, the rest of the program runs whole (undivided).
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import threading
import weakref
from typing import Any, Callable, Iterator, NamedTuple

from _hvdshim import import_hooks
from _hvdshim.native import c, ok
from _hvdshim.patching import replace
from _hvdshim.step_state import job

JOIN_WAIT_SECONDS = 3


class Wait(NamedTuple):
    waiter: int
    thread: threading.Thread
    is_over: Callable[[], bool]


_waits: list[Wait] = []
_changed = threading.Condition()
# Maps each future to the threads of its pool.
_pools: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_attempts = itertools.count()
_waits_for_join = True
_task = threading.local()  # has `waiter` once the thread has tried to take over; None if that failed


def has_rivals(thread: threading.Thread) -> bool:
    """Whether a non-daemon thread runs, or a daemon with the same code, which may share a task queue."""

    def code_of(each: threading.Thread) -> Any:
        target = getattr(each, "_target", None)
        return type(each), getattr(target, "__code__", type(target))

    waiting = {thread.ident, job.thread, threading.main_thread().ident, *(wait.waiter for wait in _waits)}
    others = (each for each in threading.enumerate() if each.ident not in waiting)
    return any(not each.daemon or code_of(each) == code_of(thread) for each in others)


def find_wait() -> Wait | None:
    me = threading.current_thread()
    mine = (wait for wait in _waits if wait.thread is me and wait.waiter == job.thread)
    return next((wait for wait in mine if not wait.is_over()), None)


def take_over(is_in_model: Callable[[], bool] = bool) -> bool:
    """Tries to make this thread speak for the rank. Each thread or task has one try."""
    global _waits_for_join
    if not (job.thread and job.shards) or hasattr(_task, "waiter") or c.whole_is_requested():
        return False
    _task.waiter, attempt, me = None, next(_attempts), threading.current_thread()
    with _changed:
        if me is threading.main_thread() or has_rivals(me):
            return False
        # A new thread may reach its model before the thread that started it reaches join().
        wait = _changed.wait_for(find_wait, JOIN_WAIT_SECONDS * _waits_for_join)
        _waits_for_join &= wait is not None
        is_busy = job.nested or job.in_backward or job.in_step or job.fitting or is_in_model()
        if wait is None or is_busy or has_rivals(me) or not ok(c.distribute_agree_if_all_ask(attempt)):
            return False
        _task.waiter, job.thread = wait.waiter, me.ident
        c.files_order_thread(True)
    return True


def may_divide() -> bool:
    """The rank's thread asks this before it divides anything. All ranks ask at the same points."""
    if not job.in_backward and ok(c.whole_decide()):
        job.is_whole = True
    return not job.is_whole


def is_followed(may_take_over: bool = False) -> bool:
    """Whether the ranks make this training call together.

    A call from another thread or a child runs as it would without the shim, and asks the job to run whole.
    """
    if job.speaks() or (may_take_over and take_over()):
        return may_divide()
    ok(c.whole_request_for_thread() if job.thread else c.whole_request_for_child())
    return False


def run_whole(why: str) -> None:
    """Stops dividing the work, for a cause that all ranks find at the same point."""
    ok(c.whole_request(why.encode(errors="replace")))
    may_divide()


def is_lent() -> bool:
    """Whether another thread speaks for the rank, and is still running."""
    return not job.speaks() and any(thread.ident == job.thread for thread in threading.enumerate())


@contextlib.contextmanager
def waiting_for(threads: list[threading.Thread], is_over: Callable[[], bool] = bool) -> Iterator[None]:
    is_first = job.thread is None and threading.current_thread() is threading.main_thread()
    if len(threads) != 1 or not (job.speaks() or is_first):
        yield
        return
    wait = Wait(threading.get_ident(), threads[0], is_over)
    with _changed:
        _waits.append(wait)
        _changed.notify_all()
    try:
        yield
    finally:
        with _changed:
            _waits.remove(wait)
            if job.thread and is_lent():  # an exception has ended the wait
                ok(c.whole_request_for_thread())
            elif job.thread:
                job.thread = wait.waiter
                c.files_order_thread(True)


def join(original: Any, thread: threading.Thread, timeout: float | None = None) -> None:
    with waiting_for([thread] if timeout is None else []):
        original(thread, timeout)


def shut_down(original: Any) -> None:
    """The main thread has ended, and Python waits for the others."""
    me = threading.current_thread()
    with waiting_for([thread for thread in threading.enumerate() if thread is not me and not thread.daemon]):
        original()


def run_task(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a pool's task, and hands the rank back to the waiter, because this thread outlives the task."""
    try:
        return function(*args, **kwargs)
    finally:
        if waiter := vars(_task).pop("waiter", None):
            job.thread = waiter
            c.files_order_thread(False)


def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    future = original(pool, run_task, function, *args, **kwargs)
    _pools[future] = pool._threads
    return future


def result(original: Any, future: Any, timeout: float | None = None) -> Any:
    with waiting_for(list(_pools.get(future, ())) if timeout is None else [], future.done):
        return original(future, timeout)


def watch_pools(module: Any) -> None:
    replace(module.ThreadPoolExecutor, "submit", submit)
    replace(sys.modules["concurrent.futures._base"].Future, "result", result)


def forget() -> None:
    """Replaces the lock in a forked child, where its holder may be gone."""
    global _changed
    _changed = threading.Condition()


def install() -> None:
    """Must run before the script, because a thread that the script waits for may import the framework."""
    replace(threading.Thread, "join", join)
    replace(threading, "_shutdown", shut_down)
    import_hooks.after("concurrent.futures.thread", watch_pools)
    os.register_at_fork(after_in_child=forget)
