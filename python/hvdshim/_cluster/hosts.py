"""The driver's view of the hosts that a placement has given it, and of processes on them."""

from __future__ import annotations

import contextlib
import itertools
import queue
import socket
import time
from concurrent.futures import Future
from typing import Callable

from .._errors import JobError, PlacementTimeout
from .agent import GRACE_SECONDS, Order
from .channel import Channel
from .driver_server import Server
from .placement import Placement, WorkerInfo

Output = Callable[[int, bytes], None]  # takes the stream (1 or 2), and the bytes written to it


class Process:
    def __init__(self, channel: Channel, number: int, output: Output) -> None:
        self._channel, self._number, self.output = channel, number, output
        self.status: Future[int | None] = Future()  # None if its agent was lost

    def signal(self, number: int) -> None:
        self._channel.send("signal", self._number, int(number))


class Link:
    """The driver's connection to one agent."""

    def __init__(self, channel: Channel, worker_info: WorkerInfo, address: str) -> None:
        self.worker_info, self.address = worker_info, address
        self.host_id = worker_info.hostname, address  # equal for all agents on one host
        self._channel = channel
        self._numbers = itertools.count()
        self._running: dict[int, Process] = {}
        self._gone = False

    def start(self, order: Order, output: Output) -> Process:
        number = next(self._numbers)
        process = self._running[number] = Process(self._channel, number, output)
        self._channel.send("start", number, order)
        if self._gone:
            self._end(number, None)
        return process

    def listen(self) -> None:
        while message := self._channel.receive():
            number, stream, detail = message
            if stream is None:
                self._end(number, detail)
            elif process := self._running.get(number):
                process.output(stream, detail)

    def abandon(self) -> None:
        self._gone = True
        for number in self._running.copy():
            self._end(number, None)

    def _end(self, number: int, status: int | None) -> None:
        if process := self._running.pop(number, None):
            process.status.set_result(status)


class Host:
    """The tasks' shares on one host. The first task's agent starts the ranks for all of them."""

    def __init__(self, links: list[Link]) -> None:
        self.link, self.worker_info = links[0], links[0].worker_info
        # A container's name often resolves nowhere else, but a list of hosts cannot hold an IPv6 address.
        self.name = self.worker_info.hostname if ":" in self.link.address else self.link.address
        shares = [link.worker_info.share for link in links]
        self.slots = sum(share.workers for share in shares)
        self.gpus = list(dict.fromkeys(gpu for share in shares for gpu in share.gpus or ()))
        self.variables = {} if shares[0].gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}


class Allocation:
    """A placement's hosts, from when they are granted until they are given back or one is lost."""

    def __init__(self, placement: Placement, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._placement = placement
        self._arrivals: queue.SimpleQueue[Link] = queue.SimpleQueue()
        self.ended: str | None = None  # the reason, once the allocation has ended
        self.hosts: list[Host] = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(placement.release, 0)
            try:
                self.server = Server(*placement.reserve(timeout))
                on_failure.callback(self._end, "the placement failed")
                self.server.services["agent"] = self._serve
                placement.occupy(self.server.credentials)
                self._gather(deadline)
            except TimeoutError:
                why = f"no placement within {timeout:g} s for {placement.describe()}"
                raise PlacementTimeout(why) from None
            self.first = self.hosts[0]
            on_failure.pop_all()

    @property
    def head(self) -> Link:
        """The agent that starts the launcher."""
        return self.first.link

    def release(self) -> None:
        self._end("the executor was shut down")
        self._placement.release(3 * GRACE_SECONDS)

    def _gather(self, deadline: float) -> None:
        links: list[Link] = []
        while len(links) < self._placement.tasks:
            try:
                links.append(self._arrivals.get(timeout=0.1))
            except queue.Empty:
                self._placement.check()
                if self.ended:
                    raise JobError(self.ended) from None
                if time.monotonic() > deadline:
                    raise TimeoutError from None
        self.hosts = by_host(links)

    def _serve(self, channel: Channel, worker_info: WorkerInfo, address: str) -> None:
        link = Link(channel, worker_info, address)
        self._arrivals.put(link)
        self._depend_on(link, f"the cluster's task on {worker_info.hostname} ({address}) was lost")

    def _depend_on(self, link: Link, loss: str) -> None:
        try:
            link.listen()
        finally:
            self._end(loss)
            link.abandon()

    def _end(self, why: str) -> None:
        self.ended = self.ended or why
        self.server.close()


def by_host(links: list[Link]) -> list[Host]:
    """Groups agents by host. The driver's host comes first, so that the driver finds rank 0's files."""
    here = socket.gethostname()
    groups: dict[tuple[str, str], list[Link]] = {}
    for link in sorted(links, key=lambda it: (it.worker_info.hostname != here, it.worker_info.share.number)):
        groups.setdefault(link.host_id, []).append(link)
    return [Host(group) for group in groups.values()]
