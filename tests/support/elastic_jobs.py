"""Running an elastic job among test hosts."""

import functools
import json
import os
import sys

from conftest import MPI5, ROOT, TESTHOSTS
from ranks import HVDSHIM, OLDEST, TENSORFLOW, Workplace, distance, installed, settings

PROGRAMS = ROOT / "tests/elastic/programs"
DISCOVERY = ["--host-discovery-script", "cat shared/hosts"]


class Cluster(Workplace):
    def __init__(self, folder):
        super().__init__(folder)
        self.need_namespaces()
        self.shared = self.folder / "shared"
        self.shared.mkdir()
        self.env.update(settings(files_shared="results:shared", launch_remote_shell="/run/testhosts --enter"))

    def use_open_mpi(self, major):
        if major == 5:
            self.env["PATH"] = f"{installed(MPI5 / 'bin')}{os.pathsep}{self.env['PATH']}"
            del self.env["OMPI_MCA_rmaps_base_oversubscribe"]

    def launch(self, *words, hosts=None, mishaps="", ok=True, env=None, verb="distribute", **elastic):
        """Keywords are settings of [elastic]. No process may be left."""
        if hosts is not None:
            self.write("shared/hosts", hosts.replace(",", "\n"))
            words = (*DISCOVERY, *words)
        for old in [*self.folder.glob("results/*"), *self.shared.glob("steps")]:
            old.unlink()
        chosen = settings(**{f"elastic_{name}": value for name, value in elastic.items()})
        sweep = [TESTHOSTS, 3, sys.executable, PROGRAMS / "sweep.py", HVDSHIM, verb]
        outcome = self.run(
            *sweep, *words, env={"MISHAPS": mishaps, **chosen, **(env or {})}, ok=ok, timeout=240
        )
        assert (self.shared / "left").read_text() == "", outcome.err
        outcome.results = [
            json.loads(path.read_text()) for path in sorted(self.folder.glob("results/*.json"))
        ]
        steps = (self.shared / "steps").read_text().split() if (self.shared / "steps").exists() else []
        outcome.steps, outcome.sizes = steps[::2], [int(size) for size in steps[1::2]]
        return outcome


def program(name, *arguments, python=OLDEST):
    backend = "tensorflow" if python == TENSORFLOW else "torch"
    return ("env", f"KERAS_BACKEND={backend}", installed(python), PROGRAMS / name, *arguments)


def undisturbed_runs(tmp_path_factory):
    """Gives a check that a job has ended as the same command does in one process, without the shim."""

    @functools.cache
    def run_alone(command):
        place = Cluster(tmp_path_factory.mktemp("alone"))
        return place.collect(command).results[0], (place.shared / "steps").read_text().split()[::2]

    def check(outcome, command):
        """Returns the steps of that one."""
        expected, steps = run_alone(command)
        assert outcome.results, outcome.err
        assert all(distance(result, expected) < 1e-7 for result in outcome.results), outcome.err
        return steps

    return check
