"""The driver's side of a launch whose ranks run functions: it sends the calls and collects the results."""

from __future__ import annotations

import contextlib
import os
import queue
import secrets
import sys
import time
from types import ModuleType
from typing import Any

from .._errors import JobError, WorkerError
from .channel import Channel
from .launcher import Launcher

OTHERS_ANSWER_SECONDS = 2
FAILED_EXIT_SECONDS = 10  # rank 0 may be writing a checkpoint
EXIT_SECONDS = 120


def worker_error(
    pickler: ModuleType, hostname: str, rank: int, traceback: str, pickled: bytes | None
) -> WorkerError:
    error = WorkerError(f"rank {rank} on {hostname} raised an exception:\n{traceback}", rank, traceback)
    with contextlib.suppress(Exception):
        error.__cause__ = pickler.loads(pickled)
    return error


class Workers:
    def __init__(self, launcher: Launcher, pickler: ModuleType) -> None:
        self._allocation, self._pickler = launcher.allocation, pickler
        self._infos = [host.worker_info for host in self._allocation.hosts for _ in range(host.slots)]
        self._are_one_process = launcher.options.mode == "distribute"
        self._channels: dict[int, Channel] = {}
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._service = f"workers-{secrets.token_hex(4)}"  # a straggler cannot join a later launch
        self._allocation.server.services[self._service] = self._serve
        self._launch = launcher.start([*self._infos[0].entry, "worker", self._service])
        self._launch.status.add_done_callback(lambda _: self._events.put((None, "gone")))
        self.alive = True
        self._collect(len(self._infos))

    def call(self, verb: str, call: bytes, only_first: bool) -> list[Any]:
        count = 1 if only_first and not self._are_one_process else len(self._infos)
        for rank in range(count):
            self._channels[rank].send(verb, call, not (only_first and rank))
        return [self._pickler.loads(result) for result in self._collect(count)]

    def finish(self) -> None:
        """At exit the ranks compare their weights, and write the report."""
        for channel in self._channels.values():
            channel.send("finish")
        self._launch.stop(EXIT_SECONDS)
        self._launch.wait()

    def abort(self) -> None:
        self.alive = False
        self._allocation.server.services.pop(self._service, None)
        for channel in self._channels.copy().values():
            channel.hang_up()
        self._launch.stop(FAILED_EXIT_SECONDS)

    def _serve(self, channel: Channel, rank: int, *_: object) -> None:
        self._channels[rank] = channel
        folders = [*map(os.path.abspath, sys.path), *self._infos[rank].module_path]
        channel.send(self._pickler.__name__, folders)
        self._events.put((rank, "returned", None))
        while message := channel.receive():
            self._events.put((rank, *message))
        self._events.put((rank, "gone"))

    def _collect(self, count: int) -> list[bytes]:
        """Collects the answers. If a rank raises and others do not answer, they hang, so all are ended."""
        results: dict[int, bytes] = {}
        error: WorkerError | None = None
        deadline: float | None = None
        while len(results) < count:
            try:
                left = None if deadline is None else max(0, deadline - time.monotonic())
                rank, event, *details = self._events.get(timeout=left)
            except queue.Empty:
                rank, event = None, "gone"
            if event == "gone":
                self.abort()
                raise error or self._death(rank)
            results[rank] = details[0]
            if event == "raised" and not error:
                error = worker_error(self._pickler, self._infos[rank].hostname, rank, *details)
                deadline = time.monotonic() + OTHERS_ANSWER_SECONDS
        if error:
            raise error
        return [results[rank] for rank in range(count)]

    def _death(self, rank: int | None) -> JobError:
        if rank is None or self._allocation.ended:
            return self._launch.failure("the workers have ended")
        failure = self._launch.failure(f"rank {rank} on {self._infos[rank].hostname} has died")
        return WorkerError(str(failure), rank, status=failure.status)
