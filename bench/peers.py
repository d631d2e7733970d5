"""One allreduce on two ranks: each library stock and preloaded, and the limit."""

from __future__ import annotations

import contextlib
import statistics
import sys
from pathlib import Path

from harness import MPIRUN, ROOT, HarnessError, format_bytes, format_seconds, format_table
from places import ONE_HOST, Place, launchers
from turns import PRELOADED, Side, Times, compare, rounds, routed_all

STOCK, FORCED, GLOO, LIMIT = "Open MPI 4.1", "Open MPI 4.1, best algorithm", "Gloo", "limit"
PROGRAMS = {STOCK: "allreduce", "Open MPI 5": "allreduce-openmpi5", "MPICH": "allreduce-mpich"}
LIBRARIES = [*PROGRAMS, GLOO]
PEERS = [STOCK, FORCED, *LIBRARIES[1:]]
ALGORITHMS = [
    "basic_linear",
    "nonoverlapping",
    "recursive_doubling",
    "ring",
    "segmented_ring",
    "rabenseifner",
]


def start(name: str, place: Place, build: Path, stack: contextlib.ExitStack) -> Side:
    side, library = Side(name, 2, stack), name.removesuffix(PRELOADED)
    variables = side.preloading(build) if name != library else {}
    if library == GLOO:
        script = [sys.executable, str(ROOT / "bench/gloo_rank.py"), str(side.folder)]
        # Gloo works in several threads, which do better if they may use either core.
        side.start(place.job(MPIRUN, lambda rank: [*script, str(rank)], variables, pinned=False))
        return side
    if name in ALGORITHMS:
        variables = {
            "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
            "OMPI_MCA_coll_tuned_allreduce_algorithm": name,
        }
    if name == LIMIT:  # a test host's /dev/shm is too small
        variables = {"OMPI_MCA_osc_sm_backing_directory": "/run/tmp"}
    library = library if library in PROGRAMS else STOCK
    program = [str(build / "bench" / PROGRAMS[library]), "--turns", str(side.folder)]
    side.start(place.job(launchers(build)[library], lambda _: program, variables))
    return side


def measure_size(sides: list[Side], size: int, turns: int) -> Times:
    times: Times = {side.name: [] for side in sides}
    for counts, order in rounds(sides, turns, warm_ups=1):
        for side in order:
            seconds, right = side.take_turn(f"shared{size}" if side.name == LIMIT else str(size))
            if right != "True":
                raise HarnessError(f"{side.name}: a wrong sum at {size} bytes")
            times[side.name] += [max(seconds)] * counts
    times[FORCED] = min((times[name] for name in ALGORITHMS), key=statistics.median)
    return times


def measure(place: Place, build: Path, sizes: list[int], turns: int) -> dict[int, Times]:
    names = [name + suffix for name in LIBRARIES for suffix in ("", PRELOADED)] + ALGORITHMS
    if place == ONE_HOST:
        names.append(LIMIT)
    else:  # such a group stays with Gloo
        names.remove(GLOO + PRELOADED)
    with contextlib.ExitStack() as stack:
        sides = [start(name, place, build, stack) for name in names]
        results = {size: measure_size(sides, size, turns) for size in sizes}
        for side in sides:
            side.end(routed_all if side.name.endswith(PRELOADED) else None)
    for size, times in results.items():
        if place.gigabits:
            times[LIMIT] = [size * 8e-9 / place.gigabits] * turns
    return results


def fastest_peer(times: Times) -> list[float]:
    return min((times[name] for name in PEERS), key=statistics.median)


def describe(results: dict[int, Times]) -> str:
    """The times, and how many times as fast the shim is."""
    first = next(iter(results.values()))
    columns = [name for name in (*PEERS, STOCK + PRELOADED, LIMIT) if name in first]
    routed = [name for name in LIBRARIES if name + PRELOADED in first]
    seconds, gains, counted = [["", *columns]], [["", *routed, "the fastest peer"]], []
    for size, times in results.items():
        pairs = [(times[name], times[name + PRELOADED]) for name in routed]
        pairs.append((fastest_peer(times), times[STOCK + PRELOADED]))
        seconds.append(
            [format_bytes(size), *(format_seconds(statistics.median(times[name])) for name in columns)]
        )
        gains.append([format_bytes(size), *(compare(*pair) for pair in pairs)])
        counted += [pairs] * (size >= 1024)
    means = [
        [[statistics.geometric_mean(turn) for turn in zip(*side)] for side in zip(*column)]
        for column in zip(*counted)
    ]
    gains.append(["Geometric mean from 1 KiB", *(compare(stock, shim) for stock, shim in means)])
    return (
        f"{format_table(seconds)}\n\nTimes as fast when preloaded, with quartiles:\n\n{format_table(gains)}"
    )
