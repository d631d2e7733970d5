#!/usr/bin/env python3
"""What the view of files adds to reading many small files on two ranks, against two plain processes."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import ROOT
from turns import two_cores

TURN = 5000  # files

# It reads one turn's files for each line of input. With the log, a rank has something in its layer.
READER = f"""
import multiprocessing, os, sys, time, zlib
def serve():
    while line := os.read(3, 100):
        names = [f"data/{{number // 1000}}/{{number}}" for number in range(int(line), int(line) + {TURN})]
        check, start = 0, time.perf_counter()
        for name in names:
            with open(name, "rb") as file:
                check = zlib.crc32(file.read(), check)
        os.write(2, f"{{time.perf_counter() - start}} {{check}}\\n".encode())
os.dup2(0, 3)
with open("log", "w"):
    serve() if sys.argv[1] == "main" else multiprocessing.get_context("fork").Process(target=serve).start()
    for worker in multiprocessing.active_children():
        worker.join()
"""

Side = list["subprocess.Popen[str]"]


def take_turn(side: Side, first: int) -> tuple[float, set[str]]:
    """The slower reader's seconds, and the checksums of both."""
    for process in side:
        print(f"{first}\n", end="", file=process.stdin, flush=True)
    answers = [process.stderr.readline().split()[-2:] for process in (side * 2)[:2] if process.stderr]
    return max(float(seconds) for seconds, _ in answers), {check for _, check in answers}


def measure(hvdshim: Path, reader: str, files: int, folder: str) -> list[float]:
    """The seconds for all files, without the view and with it. The sides take short turns."""
    launchers = [
        [["taskset", "-c", core] for core in two_cores()],
        [[str(hvdshim), "distribute", "-np", "2"]],
    ]
    env, totals = {**os.environ, "HVDSHIM_CONFIG": os.devnull}, [0.0, 0.0]
    with contextlib.ExitStack() as stack:

        def start(launcher: list[str]) -> "subprocess.Popen[str]":
            command, pipe = [*launcher, sys.executable, "-S", "-c", READER, reader], subprocess.PIPE
            process = subprocess.Popen(command, env=env, cwd=folder, stdin=pipe, stderr=pipe, text=True)
            return stack.enter_context(process)

        sides = [[start(launcher) for launcher in side] for side in launchers]
        for side in sides:
            take_turn(side, files - TURN)
        for turn, first in enumerate(range(0, files, TURN)):
            checks = set()
            for index in (turn % 2, 1 - turn % 2):
                seconds, found = take_turn(sides[index], first)
                totals[index] += seconds
                checks |= found
            if len(checks) != 1:
                raise SystemExit("the processes have read different bytes")
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--passes", type=int, default=11)
    options, files = parser.parse_args(), 100_000
    with tempfile.TemporaryDirectory() as folder:
        for number in range(files):
            path = Path(folder, f"data/{number // 1000}/{number}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.urandom(1024))
        os.sync()
        print(f"Time for {files} files with the view, over that without: median (quartiles)")
        for reader, title in (("main", "in the main thread"), ("worker", "in a worker process")):
            hvdshim = options.build.resolve() / "hvdshim"
            passes = [measure(hvdshim, reader, files, folder) for _ in range(options.passes)]
            low, middle, high = statistics.quantiles(within / without for without, within in passes)
            each = statistics.median(without for without, _ in passes) / files * 1e6
            print(f"{title:22}{middle:5.2f} ({low:.2f} to {high:.2f}); a file takes {each:.1f} us without")


if __name__ == "__main__":
    main()
