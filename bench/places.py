"""Where two ranks run, and the commands that start them there under each MPI."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness import MPIRUN, TESTHOSTS
from turns import two_cores


@dataclass(frozen=True)
class Place:
    title: str
    hosts: int
    gigabits: int = 0

    def enter(self) -> list[str]:
        """One host is a test host too, because launchers listen on every interface."""
        rate = ["--rate", f"{self.gigabits}gbit"] if self.gigabits else []
        return ["taskset", "-c", ",".join(two_cores()), TESTHOSTS, *rate, str(self.hosts)]

    def job(
        self,
        launcher: str | Path,
        program: Callable[[int], Sequence[str | Path]],
        variables: Mapping[str, str],
        pinned: bool = True,
    ) -> list[str]:
        """Runs `program(rank)` twice. `launcher` is an Open MPI's mpirun, or MPICH's mpiexec."""
        variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **variables}
        hydra = "mpiexec" in Path(launcher).name
        flags = [] if hydra else ["--bind-to", "none"]
        if self.hosts > 1:
            flags += ["-hosts" if hydra else "-H", "host1,host2"]
            # Test hosts share memory, and some libraries would find that out.
            variables.update(GLOO_SOCKET_IFNAME="net0", UCX_TLS="self,tcp", FI_PROVIDER="tcp")
        command = [*self.enter(), str(launcher), *flags]
        for rank, core in enumerate(two_cores()):
            command += [":"] * rank + ["-np", "1"] + ["taskset", "-c", core] * pinned
            command += ["env", *map("=".join, variables.items()), *map(str, program(rank))]
        return command


ONE_HOST = Place("one host", 1)
TWO_HOSTS = Place("two hosts, link not limited", 2)
GIGABIT = Place("two hosts, 1 Gbit/s", 2, 1)


def launchers(build: Path) -> dict[str, str | Path]:
    return {
        "Open MPI 4.1": MPIRUN,
        "Open MPI 5": build / "tools/openmpi5/bin/mpirun",
        "MPICH": "mpiexec.mpich",
    }
