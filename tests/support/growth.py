"""How messages grow with the ranks, a model of a large job, and a soak. The benchmarks use this too."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from commands import MPIRUN, TESTHOSTS, HarnessError, execute

KIB, MIB = 2**10, 2**20
LARGE = 4 * MIB
CASES = {
    "4": "4 B",
    "1x4": "4 B, nonblocking",
    "1000x1024": "1,000 x 1 KiB, nonblocking",
    str(LARGE): "4 MiB",
}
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
        build / "tools/openmpi5/bin/mpirun",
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


def soak(build: Path, hosts: int, each: int, operations: int) -> list[list[int]]:
    lines = run(
        MPIRUN, hosts, each, [str(build / "bench/soak"), str(operations)], build / "libhvdshim.so", {}
    )
    return [[int(word) for word in line] for line in lines]
