"""`make bench`: the figures in docs/performance.md."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from demo import compare_training
from harness import (
    MPIRUN,
    ROOT,
    Comparison,
    Harness,
    Row,
    format_bytes,
    local_environment,
    positive,
    require_routing,
    run_main,
    write_json,
)

KIB, MIB = 2**10, 2**20
TESTHOSTS = str(ROOT / "scripts/testhosts")
TWO_RANKS = [MPIRUN, "-np", "2"]
TWO_HOSTS = [TESTHOSTS, "2", MPIRUN, "-H", "host1,host2"]
# The test hosts do not know that they share cores. Unless told to yield, stock would spin them away.
SLOW_LINK = [
    TESTHOSTS,
    "--rate",
    "1gbit",
    "2",
    MPIRUN,
    "-H",
    "host1:2,host2:2",
    "--mca",
    "mpi_yield_when_idle",
    "1",
]


class Suite:
    def __init__(self, build: Path, runs: int) -> None:
        self.build = build
        self.harness = Harness(
            build / "libhvdshim.so", runs, timeout=600, env=local_environment(), wall=False
        )

    def allreduce(
        self,
        title: str,
        launcher: list[str],
        cases: list[int | str],
        settings: Mapping[str, str] | None = None,
        kind: str = "time",
        program: str = "allreduce",
    ) -> Comparison:
        command = [*launcher, str(self.build / "bench" / program), *map(str, cases)]
        result = self.harness.compare(title, command, settings)
        require_routing(result)
        result.rows = [row for row in result.rows if row.kind == kind]
        for row in result.rows:
            calls, times, size = row.name.rpartition("x")
            if size.isdigit():
                row.name = (f"{calls} nonblocking x " if times else "") + format_bytes(int(size))
        return result

    def sweep(self, title: str, launcher: list[str], program: str = "allreduce") -> Comparison:
        result = self.allreduce(title, launcher, [KIB * 4**k for k in range(10)], program=program)
        stock = [statistics.geometric_mean(run) for run in zip(*(row.stock for row in result.rows))]
        shim = [statistics.geometric_mean(run) for run in zip(*(row.shim for row in result.rows))]
        result.rows.append(Row("time", "geometric mean", stock, shim))
        return result

    def sizes(self) -> list[Comparison]:
        return [self.sweep("MPI_Allreduce, one host, 2 ranks", TWO_RANKS)]

    def mpich(self) -> list[Comparison]:
        # Its launcher listens on every interface.
        launcher = [TESTHOSTS, "1", "mpirun.mpich", "-bind-to", "core", "-np", "2"]
        cases: list[int | str] = ["1000x1024", 4, "pingpong"]
        return [
            self.sweep("MPICH: MPI_Allreduce, one host, 2 ranks", launcher, "allreduce-mpich"),
            self.allreduce("MPICH: other calls", launcher, cases, program="allreduce-mpich"),
        ]

    def small(self) -> list[Comparison]:
        cases: list[int | str] = ["1000x1024", f"1x{MIB}", "1x8", 4, "pingpong", "churn"]
        threads_off = {"HVDSHIM_INTERCEPT_MPI_THREADS": "off"}
        return [
            self.allreduce("Other calls, one host, 2 ranks", TWO_RANKS, cases),
            self.allreduce("With mpi_threads = off", TWO_RANKS, [4, "pingpong"], threads_off),
        ]

    def hosts(self) -> list[Comparison]:
        cases: list[int | str] = ["1000x1024", "1x8", 4, KIB, 64 * KIB, MIB, 16 * MIB]
        return [self.allreduce("Two hosts, 1 rank each, link not limited", TWO_HOSTS, cases)]

    def gigabit(self) -> list[Comparison]:
        title = "Two hosts, 2 ranks each, 1 Gbit/s (the wire needs 134 ms)"
        return [
            self.allreduce(title, SLOW_LINK, [16 * MIB]),
            self.allreduce(
                "With compression = bf16", SLOW_LINK, [16 * MIB], {"HVDSHIM_ENGINE_COMPRESSION": "bf16"}
            ),
        ]

    def crowded(self) -> list[Comparison]:
        launcher = [
            "taskset",
            "-c",
            "0,1",
            MPIRUN,
            "-np",
            "8",
            "--bind-to",
            "none",
            "--mca",
            "mpi_yield_when_idle",
            "1",
        ]
        return [self.allreduce("8 ranks on 2 cores", launcher, [KIB, MIB, 16 * MIB, "1000x1024"])]

    def memory(self) -> list[Comparison]:
        title = "Peak resident memory of a rank that reduces"
        return [
            self.allreduce(f"{title} {format_bytes(size)}", TWO_RANKS, [size], kind="memory")
            for size in (KIB, MIB, 256 * MIB)
        ]

    def training(self) -> list[Comparison]:
        return [compare_training(self.build, self.harness.runs, [])]


PARTS: dict[str, Callable[[Suite], list[Comparison]]] = {
    part.__name__: part
    for part in (
        Suite.sizes,
        Suite.small,
        Suite.mpich,
        Suite.hosts,
        Suite.gigabit,
        Suite.crowded,
        Suite.memory,
        Suite.training,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--runs", type=positive, default=5, help="pairs of runs (5)")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    suite = Suite(args.build.resolve(), args.runs)
    results: list[Comparison] = []
    output = args.build / "bench.json"
    for name in args.only:
        for result in PARTS[name](suite):
            print(result.table(), end="\n\n", flush=True)
            results.append(result)
        write_json(output, results)
    print(f"Every measurement is in {output}.")


if __name__ == "__main__":
    run_main(main)
