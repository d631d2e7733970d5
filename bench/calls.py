"""What else the shim changes in an MPI program, with whole runs in turns: other calls, memory and growth."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from demo import compare_training
from harness import (
    KIB,
    MIB,
    MPIRUN,
    TESTHOSTS,
    Comparison,
    Harness,
    format_bytes,
    local_environment,
    require_routing,
)

TWO_RANKS = [MPIRUN, "-np", "2"]
# Unless told to yield, stock would spin shared cores away.
YIELD = ["--mca", "mpi_yield_when_idle", "1"]
SLOW_LINK = [TESTHOSTS, "--rate", "1gbit", "2", MPIRUN, "-H", "host1:2,host2:2", *YIELD]
CROWDED = ["taskset", "-c", "0,1", MPIRUN, "-np", "8", "--bind-to", "none", *YIELD]


class Calls:
    def __init__(self, build: Path, runs: int) -> None:
        self.build = build
        self.harness = Harness(
            build / "libhvdshim.so", runs, timeout=600, env=local_environment(), wall=False
        )

    def compare(
        self,
        title: str,
        launcher: list[str],
        cases: list[int | str],
        settings: Mapping[str, str] | None = None,
        memory: bool = False,
    ) -> Comparison:
        result = self.harness.compare(
            title, [*launcher, str(self.build / "bench/allreduce"), *map(str, cases)], settings
        )
        require_routing(result)
        result.rows = [row for row in result.rows if memory or row.kind == "time"]
        for row in result.rows:
            calls, times, size = row.name.rpartition("x")
            if size.isdigit():
                row.name = (f"{calls} nonblocking x " if times else "") + format_bytes(int(size))
        return result

    def others(self) -> list[Comparison]:
        bf16 = {"HVDSHIM_ENGINE_COMPRESSION": "bf16"}
        return [
            compare_training(self.build, self.harness.runs, []),
            self.compare("One host", TWO_RANKS, [f"1x{MIB}", "churn"]),
            self.compare("Two hosts of two ranks, 1 Gbit/s", SLOW_LINK, [16 * MIB]),
            self.compare("With compression = bf16", SLOW_LINK, [16 * MIB], bf16),
            self.compare("8 ranks on 2 cores", CROWDED, [KIB, MIB, 16 * MIB, "1000x1024"]),
        ]

    def growth(self) -> list[Comparison]:
        cases = ["100x1024", "1000x1024", "10000x1024", *(str(size * MIB) for size in (4, 40, 400))]
        return [self.compare("Growth", TWO_RANKS, [case], memory=True) for case in cases]
