"""Programs that stay alive and take short turns: a machine's speed drifts by more than they differ."""

from __future__ import annotations

import contextlib
import json
import os
import select
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import HarnessError

TIMEOUT = 300


def two_cores() -> list[str]:
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        raise HarnessError("this needs two cores")
    return [str(core) for core in cores]


class Side:
    """Each of its ranks answers an order with the seconds that it took, and a value to check."""

    def __init__(self, name: str, ranks: int, stack: contextlib.ExitStack) -> None:
        self.name, self.stack = name, stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdshim-")))
        self.orders, self.results = (
            [self.pipe(f"{kind}{rank}") for rank in range(ranks)] for kind in ("go", "done")
        )
        self.processes: list[subprocess.Popen[bytes]] = []

    def pipe(self, name: str) -> int:
        os.mkfifo(self.folder / name)
        descriptor = os.open(self.folder / name, os.O_RDWR)
        self.stack.callback(os.close, descriptor)
        return descriptor

    def start(self, command: list[str], **variables: str) -> None:
        env = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HVDSHIM_REPORT_FILE": str(self.folder / "report.json"),
            **variables,
        }
        self.processes.append(self.stack.enter_context(subprocess.Popen(command, env=env)))
        self.stack.callback(self.processes[-1].terminate)

    def preloading(self, build: Path) -> dict[str, str]:
        """The variables for a rank that its launcher gives no environment."""
        return {"LD_PRELOAD": str(build / "libhvdshim.so"), "HVDSHIM_REPORT_FILE": str(self.folder / "report.json")}

    def read(self, pipe: int) -> list[str]:
        for _ in range(TIMEOUT):
            if select.select([pipe], [], [], 1)[0]:
                return os.read(pipe, 256).decode().split()
            if any(process.poll() is not None for process in self.processes):
                break
        raise HarnessError(f"{self.name}: a process has ended or hangs")

    def take_turn(self, order: str = "go") -> tuple[list[float], str]:
        for pipe in self.orders:
            os.write(pipe, f"{order}\n".encode())
        answers = [self.read(pipe) for pipe in self.results]
        return [float(seconds) for seconds, _ in answers], answers[0][1]

    def end(self, did_the_work: Callable[[Any], bool] | None = None) -> None:
        """`did_the_work` judges the shim's report."""
        for pipe in self.orders:
            os.write(pipe, b"\n")
        if any(process.wait(TIMEOUT) for process in self.processes):
            raise HarnessError(f"{self.name}: a process has failed")
        if did_the_work and not did_the_work(report := json.loads((self.folder / "report.json").read_text())):
            raise HarnessError(f"{self.name}: the shim did not do the work: {report}")


def serve(folder: Path, rank: object, answer: Callable[[str], str]) -> None:
    """The other end, for a rank."""
    with open(folder / f"go{rank}") as orders, open(folder / f"done{rank}", "w") as results:
        while order := orders.readline().strip():
            print(answer(order), file=results, flush=True)


def rounds(sides: list[Side], turns: int, warm_ups: int = 2) -> Iterator[tuple[bool, list[Side]]]:
    """Whether a round counts, as the warm-ups do not, and its order of sides."""
    if turns < 2:
        raise HarnessError("this needs two turns")
    return ((turn >= 0, sides[:: -1 if turn % 2 else 1]) for turn in range(-warm_ups, turns))


def compare(own: list[float], base: list[float], digits: int = 2) -> str:
    low, middle, high = statistics.quantiles([a / b for a, b in zip(own, base)], n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def routed_all(report: Any) -> bool:
    return bool(report["routed"] and not report["passed_through"])
