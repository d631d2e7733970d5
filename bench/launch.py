#!/usr/bin/env python3
"""What the launcher adds to starting two processes on this host."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness import LOCAL_MPI, ROOT

PROGRAM = ["printenv", "HVDSHIM_SIZE", "OMPI_COMM_WORLD_SIZE", "PLAIN_SIZE"]


def milliseconds(command: list[str], folder: str) -> float:
    shell = ["sh", "-c", '"$@"; true', "sh", *PROGRAM]
    env = {**os.environ, **LOCAL_MPI, "HVDSHIM_CONFIG": os.devnull}
    start = time.perf_counter()
    done = subprocess.run([*command, *shell], env=env, cwd=folder, capture_output=True, check=True)
    taken = (time.perf_counter() - start) * 1000
    if not done.stdout.endswith(b"2\n"):
        raise SystemExit(f"{command[0]} did not start two ranks")
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--turns", type=int, default=100)
    options = parser.parse_args()
    hvdshim = str(options.build.resolve() / "hvdshim")
    sides = {
        "two processes from a shell": ["sh", "-c", 'export PLAIN_SIZE=2; "$@" & "$@"; wait', "sh"],
        "hvdshim distribute": [hvdshim, "distribute", "-np", "2"],
        "mpirun": ["mpirun", "-np", "2"],
        "hvdshim run, through mpirun": [hvdshim, "run", "-np", "2"],
    }
    with tempfile.TemporaryDirectory() as folder:
        turns = [[milliseconds(side, folder) for side in sides.values()] for _ in range(options.turns)]
    print("Milliseconds more than the first side in the same turn: median (quartiles)")
    for index, name in enumerate(sides):
        low, middle, high = statistics.quantiles(turn[index] - turn[0] * (index > 0) for turn in turns)
        print(f"{name:30}{middle:6.1f} ({low:.1f} to {high:.1f}){'' if index else ' in all'}")


if __name__ == "__main__":
    main()
