"""Runs a function as an elastic job of its own: every rank of every attempt calls it once, and exits."""

from __future__ import annotations

import collections
import contextlib
import os
import secrets
import sys
from types import ModuleType
from typing import Any

from .._errors import JobError, WorkerError
from .channel import Channel
from .launcher import Launcher
from .worker_pool import worker_error


class ElasticCall:
    def __init__(self, launcher: Launcher, pickler: ModuleType, call: bytes) -> None:
        self._launcher, self._pickler, self._call = launcher, pickler, call
        self._worker_info = launcher.allocation.first.worker_info
        # These are keyed by attempt, because a rank that was cut off may answer late.
        self._sizes: dict[int, int] = {}
        self._results: dict[int, dict[int, bytes]] = collections.defaultdict(dict)
        self._errors: dict[int, WorkerError] = {}

    def run(self) -> list[Any]:
        services, service = self._launcher.allocation.server.services, f"call-{secrets.token_hex(4)}"
        services[service] = self._serve
        launch = self._launcher.start([*self._worker_info.entry, "worker", service])
        status = launch.status.result()
        del services[service]
        last = max(self._sizes, default=0)
        if status != 0:
            failure, error = launch.failure("the job failed"), self._errors.get(last)
            if status is None or not error:
                raise failure
            raise WorkerError(f"{error}\n{failure}", error.rank, error.traceback, status) from error.__cause__
        results = self._results[last]
        if 0 not in results:
            raise JobError("rank 0 has exited before the function returned")
        # Under `continue`, a job ends well without some of its ranks.
        return [self._pickler.loads(results[r]) if r in results else None for r in range(self._sizes[last])]

    def _serve(self, channel: Channel, rank: int, size: int, attempt: int, hostname: str) -> None:
        self._sizes[attempt] = size
        folders = [*map(os.path.abspath, sys.path), *self._worker_info.module_path]
        channel.send(self._pickler.__name__, folders)
        channel.send("run", self._call, True)
        event, *details = channel.receive() or ("gone",)
        if event == "returned":
            self._results[attempt][rank] = details[0]
            channel.send("finish")
            channel.receive()
        elif event == "raised":  # hanging up makes the rank fail, as a script would
            error = worker_error(self._pickler, hostname, rank, *details)
            if self._errors.setdefault(attempt, error) is error:
                with contextlib.suppress(OSError, ValueError):
                    print(f"hvdshim: {error}", end="", file=sys.stderr)
