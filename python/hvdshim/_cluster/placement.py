"""What a cluster has to supply: tasks that hold resources. It knows nothing of launching."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, Protocol

from ._channel import Ticket
from ._errors import JobError
from ._paths import command


class Share(NamedTuple):
    """What the cluster granted to one task."""

    number: int
    workers: int
    cpus_per_worker: float
    gpus: list[str] | None  # None if the cluster does not hand them out


class Seat(NamedTuple):
    """A share, and how to run things where it is."""

    share: Share
    hostname: str
    command: str
    entry: list[str]
    module_path: list[str]


class Placement(Protocol):
    tasks: int

    def reserve(self, timeout: float) -> tuple[str, str]:
        """Returns the address for the driver to listen on, and the one by which the tasks reach that."""

    def occupy(self, ticket: Ticket) -> None:
        """Starts the tasks, which each call `hold`."""

    def check(self) -> None:
        """Raises JobError if a task has failed."""

    def describe(self) -> str:
        """What was asked for, and what the cluster has."""

    def release(self, patience: float) -> None:
        """Gives back whatever was taken, after waiting so long for the tasks to return."""


def require_positive(**numbers: int) -> None:
    for name, value in numbers.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number from 1, not {value!r}")


def require_rising(**numbers: int | None) -> None:
    given = {name: value for name, value in numbers.items() if value is not None}
    require_positive(**given)
    for lower, upper in zip(given, list(given)[1:]):
        if given[lower] > given[upper]:
            raise ValueError(f"{lower} ({given[lower]}) must be at most {upper} ({given[upper]})")


def hold(ticket: Ticket, share: Share) -> None:
    """A task's body. The agent is a process of its own, so that it can clean up when the task is killed."""
    entry = [sys.executable, str(Path(__file__).resolve().with_name("_entry.py"))]
    seat = Seat(share, socket.gethostname(), str(command()), entry, [os.path.abspath(p) for p in sys.path])
    pipe = subprocess.PIPE
    with subprocess.Popen([*entry, "agent"], stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT) as agent:
        assert agent.stdin and agent.stdout
        pickle.dump((ticket, seat), agent.stdin)
        agent.stdin.flush()
        try:
            complaint = agent.stdout.read().decode(errors="replace").strip()
        finally:
            agent.stdin.close()
    if agent.returncode:
        raise JobError(complaint or f"the agent on {seat.hostname} ended with status {agent.returncode}")
