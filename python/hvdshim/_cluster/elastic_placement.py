"""A placement for elastic jobs: each worker is a task of its own, and a task that ends is submitted again."""

from __future__ import annotations

import abc
import concurrent.futures
import itertools
import threading
from concurrent.futures import Future
from typing import Any

from .._errors import JobError
from .channel import Credentials
from .placement import Placement
from .threads import in_background

POLL_SECONDS = 1
ROUNDS_TO_START = 3


class ElasticPlacement(Placement):
    def __init__(self, tasks: int) -> None:
        self.tasks = tasks  # how many are needed to start
        self.connected: set[int] = set()  # the numbers of the tasks whose agents have connected
        self._asked: dict[int, Future[Any]] = {}
        self._refiller: threading.Thread | None = None

    @abc.abstractmethod
    def wanted(self) -> int:
        """How many tasks to have, running or waiting for resources."""

    @abc.abstractmethod
    def _ask(self, credentials: Credentials, number: int) -> Future[Any]:
        """Submits a task, which calls `hold`."""

    @abc.abstractmethod
    def _cancel(self, number: int) -> None: ...

    def occupy(self, credentials: Credentials) -> None:
        self.connected, self._asked = set(), {}
        self._failure: BaseException | None = None
        self._failed_rounds = 0
        self._stopping = threading.Event()
        self._refiller = in_background(self._refill, credentials)

    def check(self) -> None:
        if self._failed_rounds >= ROUNDS_TO_START:
            raise JobError(f"the cluster's tasks could not start: {self._failure}")

    def stop_asking(self) -> None:
        """Cancels the waiting tasks, which would otherwise take the resources that running ones give back."""
        refiller, self._refiller = self._refiller, None
        if refiller:
            self._stopping.set()
            refiller.join()
            waiting = {number: self._asked.pop(number) for number in self._asked.keys() - self.connected}
            for number in waiting:
                self._cancel(number)
            concurrent.futures.wait(waiting.values(), 2 * POLL_SECONDS)  # cancelling takes effect later

    def release(self, timeout: float) -> None:
        self.stop_asking()
        asked, self._asked = self._asked, {}
        concurrent.futures.wait(asked.values(), timeout)
        for number, task in asked.items():
            if not task.done():
                self._cancel(number)

    def _refill(self, credentials: Credentials) -> None:
        numbers = itertools.count()
        while True:
            ended = [self._asked.pop(number) for number, task in self._asked.copy().items() if task.done()]
            failures = [task.exception() for task in ended]
            try:
                for number in itertools.islice(numbers, max(0, self.wanted() - len(self._asked))):
                    self._asked[number] = self._ask(credentials, number)
            except Exception as error:  # the cluster's head may be back by the next round
                failures.append(error)
            if failure := next(filter(None, failures), None):
                self._failure = failure
                self._failed_rounds += 1
            if self._stopping.wait(POLL_SECONDS):
                return
