"""How messages grow with the ranks, a model of a large job, and a soak."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import (
    KIB,
    MIB,
    MPIRUN,
    TESTHOSTS,
    HarnessError,
    execute,
    format_bytes,
    format_seconds,
    format_table,
)
from places import launchers

LARGE = 4 * MIB
CASES = {
    "4": "4 B",
    "1x4": "4 B, nonblocking",
    "1000x1024": "1,000 x 1 KiB, nonblocking",
    str(LARGE): "4 MiB",
}
LAYOUTS = [(2, 1), (4, 1), (8, 1), (16, 1), (32, 1), (8, 4)]  # hosts, and ranks on each
LATENCY, RATE = 25e-6, 25e9 / 8  # of the network in the model

Counts = dict[str, list[int]]  # messages and bytes for each case


def run(
    mpirun: str | Path,
    hosts: int,
    each: int,
    program: Sequence[str],
    library: Path | None,
    variables: Mapping[str, str],
) -> list[list[str]]:
    """The words of each line of output."""
    where = ",".join(f"host{host + 1}:{each}" for host in range(hosts))
    crowded = {"OMPI_MCA_mpi_yield_when_idle": "1"} if hosts * each > 2 else {}
    with tempfile.TemporaryDirectory(prefix="hvdshim-") as scratch:
        report = Path(scratch, "report.json")
        shim = {"LD_PRELOAD": str(library), "HVDSHIM_REPORT_FILE": str(report)} if library else {}
        settings = map("=".join, {**crowded, **shim, **variables}.items())
        done = execute(
            [TESTHOSTS, str(hosts), str(mpirun), "-H", where, "env", *settings, *program], os.environ, 600
        )
        if done.returncode or (library and not json.loads(report.read_text())["routed"]):
            raise HarnessError(
                f"{program[0]} has failed, or the shim did none of the work\n{done.stderr[-2000:]}"
            )
    return [line.split() for line in done.stdout.splitlines()]


def count(build: Path, hosts: int, each: int, preloaded: bool) -> Counts:
    variables = {
        "OMPI_MCA_pml": "ob1,monitoring",
        "OMPI_MCA_pml_monitoring_enable": "1",
        # So every step has one round of agreement, with messages of its own.
        "HVDSHIM_FUSION_CACHE_CAPACITY": "0",
        "HVDSHIM_FUSION_CYCLE_TIME": "10s",
    }
    library = build / "libhvdshim.so" if preloaded else None
    lines = run(
        launchers(build)["Open MPI 5"],
        hosts,
        each,
        [str(build / "bench/counts-openmpi5"), *CASES],
        library,
        variables,
    )
    return {case: [int(messages), int(size)] for case, messages, size in lines}


def model(hosts: int, size: int) -> tuple[int, float]:
    """A host's messages for one blocking call, and its seconds. `hosts` is a power of two, above 2."""
    rounds = int(math.log2(hosts))
    if size < hosts * 16 * KIB:
        return rounds, rounds * (LATENCY + size / RATE)
    slice_bytes = min(hosts * 63 * KIB, MIB)
    slices, steps, window = math.ceil(size / slice_bytes), 2 * (hosts - 1), 8 if hosts == 4 else 4
    waiting = math.ceil(slices / window) * steps * LATENCY
    return rounds + slices * steps, rounds * LATENCY + waiting + steps / hosts * size / RATE


def measure_counts(build: Path, layouts: Sequence[tuple[int, int]]) -> dict[str, dict[str, Counts]]:
    results = {}
    for hosts, each in layouts:
        ours = count(build, hosts, each, True)
        for size in (4, LARGE):
            if hosts > 2 and ours[str(size)][0] != model(hosts, size)[0]:
                raise HarnessError(f"the model is wrong for {size} bytes on {hosts} hosts: {ours}")
        results[f"{hosts} x {each}"] = {"shim": ours, "stock": count(build, hosts, each, False)}
    return results


def describe_counts(results: dict[str, dict[str, Counts]]) -> str:
    rows = [["Hosts x ranks", *CASES.values()]]
    for layout, sides in results.items():
        pairs = [(sides["shim"][case], sides["stock"][case]) for case in CASES]
        rows.append(
            [
                layout,
                *(
                    f"{ours[0]}, {format_bytes(ours[1])} ({stock[0]}, {format_bytes(stock[1])})"
                    for ours, stock in pairs
                ),
            ]
        )
    sizes = [4, 16 * MIB, 256 * MIB]
    modelled = [["Hosts x ranks", *map(format_bytes, sizes)]]
    for hosts in (64, 512):
        costs = [model(hosts, size) for size in sizes]
        modelled.append(
            [f"{hosts} x {512 // hosts}", *(f"{sent}, {format_seconds(time)}" for sent, time in costs)]
        )
    return (
        f"Messages and bytes from the busiest rank, with Open MPI 5's in brackets:\n\n"
        f"{format_table(rows)}\n\n"
        f"A model of 512 ranks, not a measurement. Messages, and time:\n\n{format_table(modelled)}"
    )


def soak(build: Path, hosts: int, each: int, operations: int) -> list[list[int]]:
    lines = run(
        MPIRUN, hosts, each, [str(build / "bench/soak"), str(operations)], build / "libhvdshim.so", {}
    )
    return [[int(word) for word in line] for line in lines]


def describe_soak(tenths: list[list[int]]) -> str:
    rows = [
        [f"{done:,}", f"{resident // KIB:,} KiB", str(files), str(threads)]
        for done, resident, files, threads in tenths
    ]
    return format_table([["Operations", "Resident", "Descriptors", "Threads"], *rows])
