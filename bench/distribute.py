"""`make bench-distribute`: a step on two ranks, against no communication and against DDP.

All sides stay alive and take short turns, because a machine's speed drifts by more than they differ."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT, HarnessError, format_seconds, positive, run_main, same_value

BASELINE, LONE, DDP = "no communication", "one half, other core idle", "DDP"
SLOWER = "the slower of those two"
SHIM, COPYING = "distribute", "distribute, zero_copy off"
SIDES = [BASELINE, SHIM, DDP, COPYING, LONE]
TIMEOUT = 300


class Side:
    """Has one thread on one core for each half of the batch."""

    def __init__(self, name: str, model: str, build: Path, stack: contextlib.ExitStack) -> None:
        self.name, self.folder = (
            name,
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hvdshim-"))),
        )
        halves = range(1 if name == LONE else 2)
        self.orders, self.results = (
            [self.pipe(f"{kind}{half}", stack) for half in halves] for kind in ("go", "done")
        )
        cores = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]
        script = [sys.executable, str(ROOT / "bench/steps.py"), model, str(self.folder)]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        commands = [
            ["taskset", "-c", cores[half], *script, "--half", str(half), *["--ddp"] * (name == DDP)]
            for half in halves
        ]
        if name in (SHIM, COPYING):
            env["HVDSHIM_REPORT_FILE"] = str(self.folder / "report.json")
            env["HVDSHIM_ENGINE_ZERO_COPY"] = "off" if name == COPYING else "on"
            commands = [
                ["taskset", "-c", ",".join(cores), str(build / "hvdshim"), "distribute", "-np", "2", *script]
            ]
        self.processes = [stack.enter_context(subprocess.Popen(command, env=env)) for command in commands]
        for process in self.processes:
            stack.callback(process.terminate)

    def pipe(self, name: str, stack: contextlib.ExitStack) -> int:
        os.mkfifo(self.folder / name)
        descriptor = os.open(self.folder / name, os.O_RDWR)
        stack.callback(os.close, descriptor)
        return descriptor

    def read(self, pipe: int) -> list[str]:
        for _ in range(TIMEOUT):
            if select.select([pipe], [], [], 1)[0]:
                return os.read(pipe, 256).decode().split()
            if any(process.poll() is not None for process in self.processes):
                break
        raise HarnessError(f"{self.name}: a process has ended or hangs")

    def take_turn(self) -> tuple[list[float], str]:
        for pipe in self.orders:
            os.write(pipe, b"go\n")
        answers = [self.read(pipe) for pipe in self.results]
        return [float(seconds) for seconds, _ in answers], answers[0][1]

    def end(self) -> None:
        for pipe in self.orders:
            os.write(pipe, b"\n")
        if any(process.wait(TIMEOUT) for process in self.processes):
            raise HarnessError(f"{self.name}: a process has failed")
        if self.name in (SHIM, COPYING):
            report = json.loads((self.folder / "report.json").read_text())
            divided = report["divided_passes"] == report["backward_passes"] - 1
            if not divided or bool(report["gradients_zero_copy"]) != (self.name == SHIM):
                raise HarnessError(f"the shim did not do the work: {report}")


def measure(model: str, build: Path, turns: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in (BASELINE, SLOWER, LONE, DDP, SHIM, COPYING)}
    with contextlib.ExitStack() as stack:
        sides = [Side(name, model, build, stack) for name in SIDES]
        for turn in range(-2, turns):
            moved = {}
            for side in sides[:: -1 if turn % 2 else 1]:
                seconds, moved[side.name] = side.take_turn()
                if turn >= 0:
                    times[side.name].append(statistics.mean(seconds))
                if turn >= 0 and side.name == BASELINE:
                    times[SLOWER].append(max(seconds))
            if not all(same_value(moved[name], moved[DDP], 1e-2) for name in (SHIM, COPYING)):
                raise HarnessError(f"the weights differ from DDP's; they have moved by {moved}")
        for side in sides:
            side.end()
    return times


def compare(own: list[float], base: list[float]) -> str:
    low, middle, high = statistics.quantiles([a / b for a, b in zip(own, base)], n=4)
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--turns", type=positive, default=30)
    parser.add_argument("models", nargs="*", default=["mlp", "deep", "transformer"])
    args = parser.parse_args()
    if len(os.sched_getaffinity(0)) < 2 or args.turns < 2:
        raise HarnessError("this needs two cores, and two turns")
    results = {}
    for model in args.models:
        times = results[model] = measure(model, args.build.resolve(), args.turns)
        print(
            f"\n{model}: medians of {args.turns} turns; ratios, with quartiles, to no communication and to"
            " DDP"
        )
        for name, own in times.items():
            print(
                f"{name:26}{format_seconds(statistics.median(own)):>10}  {compare(own, times[BASELINE])}  "
                f"{compare(own, times[DDP])}",
                flush=True,
            )
    (args.build / "bench-distribute.json").write_text(
        json.dumps({"schema": 1, "seconds": results}, indent=1) + "\n"
    )


if __name__ == "__main__":
    run_main(main)
