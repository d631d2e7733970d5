"""Starts processes for the driver on one host. When the driver or the task goes, it ends them all."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from typing import IO, Callable, NamedTuple

from ._channel import TICKET_VARIABLE, Ticket, dial
from ._placement import Seat
from ._reaper import adopt_orphans, end_descendants, exit_status
from ._threads import in_background

CANNOT_RUN = 127
LAST_OUTPUT_SECONDS = 2


class Order(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    folder: str | None = None
    needs_folder: bool = False  # otherwise the task's own will do
    input: bytes = b""
    farewell: int = 0  # a signal for it when the driver goes, before everything gets SIGTERM


class Agent:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.channel = dial(ticket)
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.farewells: dict[int, int] = {}

    def serve(self, seat: Seat) -> None:
        in_background(self.watch_task)
        self.channel.send("agent", seat, self.channel.address)
        while message := self.channel.receive():
            verb, number, detail = message
            if verb == "start":
                self.start(number, detail)
            elif process := self.running.get(number):
                process.send_signal(detail)
        for number, process in self.running.copy().items():
            process.send_signal(self.farewells[number])

    def watch_task(self) -> None:
        os.read(0, 1)
        self.channel.hang_up()

    def start(self, number: int, order: Order) -> None:
        folder = order.folder if order.needs_folder or os.path.isdir(order.folder or "") else None
        variables = {**os.environ, **order.variables, TICKET_VARIABLE: self.ticket.text()}
        variables["PWD"] = folder or os.getcwd()
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                order.command, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, cwd=folder, env=variables
            )
        except (OSError, ValueError) as error:
            self.channel.send(number, 2, f"hvdshim: cannot start the job: {error}\n".encode(errors="replace"))
            self.channel.send(number, None, CANNOT_RUN)
            return
        self.running[number], self.farewells[number] = process, order.farewell
        in_background(self.follow, number, process, order.input)

    def follow(self, number: int, process: subprocess.Popen[bytes], given: bytes) -> None:
        relays = [in_background(self.relay, number, *s) for s in ((1, process.stdout), (2, process.stderr))]
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(given)
        status = exit_status(process.wait())
        deadline = time.monotonic() + LAST_OUTPUT_SECONDS  # a daemon may keep the pipes for ever
        for relay in relays:
            relay.join(deadline - time.monotonic())
        del self.running[number]
        self.channel.send(number, None, status)

    def relay(self, number: int, stream: int, pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(65536):
                self.channel.send(number, stream, data)


def main() -> int:
    ticket, seat = pickle.load(sys.stdin.buffer)
    # Ray and Spark block or ignore some signals, and the ranks would inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)

    def in_own_session() -> int:
        os.setsid()
        return _guard(lambda: Agent(ticket).serve(seat))

    # Ray kills a dead task's process group, so the guard that adopts MPI's daemon stands outside that.
    return _guard(in_own_session)


def _guard(work: Callable[[], int | None]) -> int:
    """Does the work in a child. Both return, and whichever of them is killed, the other cleans up."""
    adopt_orphans()
    inner = os.fork()
    try:
        if not inner:
            return work() or 0
        while (ended := os.wait())[0] != inner:
            pass
        return exit_status(os.waitstatus_to_exitcode(ended[1]))
    finally:
        end_descendants()
