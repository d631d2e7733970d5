"""`make bench-autotune`: what autotune chooses from a poor start, against the best point of a grid."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import random
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness import (
    LOCAL_MPI,
    MEASURE,
    MPIRUN,
    TESTHOSTS,
    HarnessError,
    execute,
    format_seconds,
    local_environment,
    positive,
    run_main,
    with_variables,
)
from turns import Side, compare

FUSION = {
    "HVDSHIM_FUSION_THRESHOLD": ["64KiB", "1MiB", "64MiB"],
    "HVDSHIM_FUSION_CYCLE_TIME": ["0ms", "300us", "1ms", "10ms"],
    "HVDSHIM_FUSION_CACHE_CAPACITY": ["0", "1024"],
}
NETWORK = {"HVDSHIM_ENGINE_ALGORITHM": ["auto", "ring", "butterfly"]}
FINALISTS, TURN_SECONDS = 5, 0.02

Variables = dict[str, str]


@dataclass
class Workload:
    title: str
    launcher: list[str]
    steps: str
    grid: dict[str, list[str]]
    poor_start: str
    tuning_seconds: float


def on_two_hosts(*options: str) -> list[str]:
    return [TESTHOSTS, *options, "2", MPIRUN, "--bind-to", "none", "-H", "host1,host2"]


WORKLOADS = {
    "small": Workload(
        "1,000 small tensors on one host",
        [MPIRUN, "-np", "2"],
        "nonblocking 1000 64 0",
        FUSION,
        "[fusion]\nthreshold = 0\ncache_capacity = 0\n",
        7,
    ),
    "network": Workload(
        "400 small tensors on two hosts",
        on_two_hosts(),
        "nonblocking 400 256 0",
        FUSION | NETWORK,
        "[fusion]\nthreshold = 0\n[engine]\nalgorithm = ring\n",
        12,
    ),
    "overlap": Workload(
        "64 tensors during their computation, at 1 Gbit/s",
        on_two_hosts("--rate", "1gbit"),
        "nonblocking 64 4096 300",
        FUSION | NETWORK,
        "[fusion]\ncycle_time = 1s\n",
        40,
    ),
}


def job(
    build: Path, workload: Workload, variables: Variables, *arguments: object
) -> tuple[list[str], Variables]:
    """The program checks every sum."""
    words = [*workload.launcher, str(build / "bench/steps"), *workload.steps.split(), *map(str, arguments)]
    return with_variables(words, {"LD_PRELOAD": str(build / "libhvdshim.so"), **variables})


def take_turns(
    build: Path, workload: Workload, settings: dict[str, Variables], turns: int
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in settings}
    with contextlib.ExitStack() as stack:
        sides = [Side(name, 2, stack) for name in settings]
        for side in sides:
            command, own = job(build, workload, settings[side.name], TURN_SECONDS, side.folder)
            side.start(command, **{**LOCAL_MPI, **own, "HVDSHIM_REPORT_FILE": ""})
            side.take_turn()
        for _ in range(turns):
            # A side's thread ticks on for a moment, which must not always fall on the same other.
            for side in random.sample(sides, len(sides)):
                times[side.name].append(statistics.mean(side.take_turn()[0]))
        for side in sides:
            side.end()
    return times


def step_time(build: Path, workload: Workload, variables: Variables, seconds: float) -> float:
    command, own = job(build, workload, variables, seconds)
    done = execute(command, {**local_environment(), **own}, 120)
    if done.returncode or not (found := MEASURE.search(done.stdout)):
        raise HarnessError(f"a run has failed\n{done.stderr[-2000:]}")
    return float(found[3])


def tune(build: Path, workload: Workload, start: Variables, saved: Path) -> Variables:
    tuning = {**start, "HVDSHIM_AUTOTUNE_ENABLED": "on", "HVDSHIM_AUTOTUNE_SAVE_FILE": str(saved)}
    step_time(build, workload, tuning, workload.tuning_seconds)
    if not saved.exists() or "The result" not in saved.read_text():
        raise HarnessError(f"autotune has not ended in {workload.tuning_seconds} s")
    return {**start, "HVDSHIM_CONFIG": str(saved)}


def measure(
    build: Path, workload: Workload, folder: Path, tunings: int, turns: int
) -> dict[str, list[float]]:
    (folder / "start.ini").write_text(workload.poor_start)
    start = {"_HVDSHIM_SYSTEM_CONFIG": str(folder / "start.ini")}
    grid = [dict(zip(workload.grid, values)) for values in itertools.product(*workload.grid.values())]
    # The best of single runs would be the luckiest, so the best few are measured again with the rest.
    finalists = sorted(grid, key=lambda point: step_time(build, workload, point, 0.3))[:FINALISTS]
    sides = {f"grid: {' '.join(point.values())}": point for point in finalists}
    for run in range(tunings):
        point = tune(build, workload, start, folder / f"{run}.ini")
        chosen = [
            line.split(" = ")[1] for line in (folder / f"{run}.ini").read_text().splitlines() if " = " in line
        ]
        sides[f"autotune {run + 1}: {' '.join(chosen)}"] = point
    sides.update({"defaults": {}, "poor start": start})
    times = take_turns(build, workload, sides, turns)
    best = min(list(times.values())[:FINALISTS], key=statistics.median)
    print(f"\n{workload.title}: a step, and its ratio to the best of {len(grid)} points, with quartiles")
    for name, own in times.items():
        print(f"{name:44}{format_seconds(statistics.median(own)):>10}  {compare(own, best)}", flush=True)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--tunings", type=positive, default=3)
    parser.add_argument("--turns", type=positive, default=60)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=" ".join(WORKLOADS))
    args = parser.parse_args()
    if args.turns < 2 or not set(args.workloads) <= set(WORKLOADS):
        parser.error(f"this needs two turns, and workloads among: {' '.join(WORKLOADS)}")
    results = {}
    for name in args.workloads:
        with tempfile.TemporaryDirectory(prefix="hvdshim-") as folder:
            results[name] = measure(
                args.build.resolve(), WORKLOADS[name], Path(folder), args.tunings, args.turns
            )
    (args.build / "bench-autotune.json").write_text(
        json.dumps({"schema": 1, "seconds": results}, indent=1) + "\n"
    )


if __name__ == "__main__":
    run_main(main)
