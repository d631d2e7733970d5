"""Starts processes for the driver on one host, and ends them all when the driver or the task ends."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from typing import IO, NamedTuple

from .channel import CREDENTIALS_VARIABLE, Credentials, connect
from .placement import WorkerInfo
from .threads import in_background

CANNOT_RUN = 127
GRACE_SECONDS = 5
LAST_OUTPUT_SECONDS = 2


class Order(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    folder: str | None = None
    needs_folder: bool = False  # if not, a missing folder is replaced by the task's own
    input: bytes = b""
    stop_signal: int = 0  # a signal for the process when the driver ends, before all processes get SIGTERM


class Agent:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.channel = connect(credentials)
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self.stop_signals: dict[int, int] = {}

    def serve(self, worker_info: WorkerInfo) -> None:
        in_background(self.watch_task)
        self.channel.send("agent", worker_info, self.channel.address)
        while message := self.channel.receive():
            verb, number, detail = message
            if verb == "start":
                self.start(number, detail)
            elif process := self.running.get(number):
                process.send_signal(detail)
        for number, process in self.running.copy().items():
            process.send_signal(self.stop_signals[number])
            process.terminate()
        # Keep reading their output while they save. `hvdshim _guard` then ends whatever is left.
        deadline = time.monotonic() + GRACE_SECONDS
        while self.running and time.monotonic() < deadline:
            time.sleep(0.05)

    def watch_task(self) -> None:
        os.read(0, 1)
        self.channel.hang_up()

    def start(self, number: int, order: Order) -> None:
        folder = order.folder if order.needs_folder or os.path.isdir(order.folder or "") else None
        variables = {**os.environ, **order.variables, CREDENTIALS_VARIABLE: self.credentials.text()}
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
        self.running[number], self.stop_signals[number] = process, order.stop_signal
        in_background(self.follow, number, process, order.input)

    def follow(self, number: int, process: subprocess.Popen[bytes], given: bytes) -> None:
        relays = [in_background(self.relay, number, *s) for s in ((1, process.stdout), (2, process.stderr))]
        assert process.stdin
        with contextlib.suppress(OSError), process.stdin:
            process.stdin.write(given)
        code = process.wait()
        deadline = time.monotonic() + LAST_OUTPUT_SECONDS  # a daemon may keep the pipes for ever
        for relay in relays:
            relay.join(deadline - time.monotonic())
        del self.running[number]
        self.channel.send(number, None, code if code >= 0 else 128 - code)  # as a shell gives it

    def relay(self, number: int, stream: int, pipe: IO[bytes]) -> None:
        with pipe:
            while data := pipe.read(65536):
                self.channel.send(number, stream, data)


def main() -> None:
    credentials, worker_info = pickle.load(sys.stdin.buffer)
    # Ray and Spark block or ignore some signals, and the ranks would inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    Agent(credentials).serve(worker_info)
