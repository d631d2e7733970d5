"""A placement for elastic jobs: each worker is a task of its own, and one that ends is asked for again."""

from __future__ import annotations

import abc
import concurrent.futures
import itertools
import threading
from concurrent.futures import Future
from typing import Any

from ._channel import Ticket
from ._errors import JobError
from ._threads import in_background

LOOK_SECONDS = 1
ROUNDS_TO_START = 3


class Crew(abc.ABC):
    def __init__(self, tasks: int) -> None:
        self.tasks = tasks  # enough to start with
        self.seated: set[int] = set()  # the numbers of those whose agents have called in
        self._asked: dict[int, Future[Any]] = {}
        self._keeper: threading.Thread | None = None

    @abc.abstractmethod
    def reserve(self, timeout: float) -> tuple[str, str]: ...

    @abc.abstractmethod
    def describe(self) -> str: ...

    @abc.abstractmethod
    def wanted(self) -> int:
        """How many tasks to have, running or waiting for resources."""

    @abc.abstractmethod
    def _ask(self, ticket: Ticket, number: int) -> Future[Any]:
        """Submits a task, which calls `hold`."""

    @abc.abstractmethod
    def _cancel(self, number: int) -> None: ...

    def occupy(self, ticket: Ticket) -> None:
        self.seated, self._asked = set(), {}
        self._failure: BaseException | None = None
        self._failed_rounds = 0
        self._stopping = threading.Event()
        self._keeper = in_background(self._keep, ticket)

    def check(self) -> None:
        if self._failed_rounds >= ROUNDS_TO_START:
            raise JobError(f"the cluster's tasks could not start: {self._failure}")

    def stop_asking(self) -> None:
        """Or the tasks that wait would take the place of those that leave."""
        keeper, self._keeper = self._keeper, None
        if keeper:
            self._stopping.set()
            keeper.join()
            for number in self._asked.keys() - self.seated:
                self._cancel(number)
                del self._asked[number]

    def release(self, patience: float) -> None:
        self.stop_asking()
        asked, self._asked = self._asked, {}
        concurrent.futures.wait(asked.values(), patience)
        for number, task in asked.items():
            if not task.done():
                self._cancel(number)

    def _keep(self, ticket: Ticket) -> None:
        numbers = itertools.count()
        while True:
            ended = [self._asked.pop(number) for number, task in self._asked.copy().items() if task.done()]
            failures = [task.exception() for task in ended]
            try:
                for number in itertools.islice(numbers, max(0, self.wanted() - len(self._asked))):
                    self._asked[number] = self._ask(ticket, number)
            except Exception as error:  # the cluster's head may be back at the next look
                failures.append(error)
            if failure := next(filter(None, failures), None):
                self._failure = failure
                self._failed_rounds += 1
            if self._stopping.wait(LOOK_SECONDS):
                return
