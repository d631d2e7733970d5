"""Running a one-process script alone and on ranks, and comparing the two."""

import functools
import json
import math
import re
import tempfile
from pathlib import Path

from conftest import BUILD, LIBRARY, ROOT, Sandbox, unavailable

HVDSHIM = BUILD / "hvdshim"
SCRIPTS = ROOT / "tests/programs/torch"
CURRENT, OLDEST = BUILD / "tools/torch/bin/python", BUILD / "tools/torch21/bin/python"
TENSORFLOW, JAX = BUILD / "tools/keras/bin/python", BUILD / "tools/jax/bin/python"
SSH = ["-p", 2222, "-i", "/run/test ssh/key"]  # for scripts/testsshd
TIMEOUT = 600
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def installed(program):
    if not program.exists():
        unavailable(f"{program} is not installed")
    return program


def settings(**values):
    return {f"HVDSHIM_{name.upper()}": str(value) for name, value in values.items()}


def distribute(ranks):
    return [HVDSHIM, "distribute", "-np", ranks]


def mpirun(launcher, *where, **values):
    variables = {
        "LD_PRELOAD": LIBRARY,
        **settings(job_mode="distribute", files_shared="results", report_file="report.json", **values),
        **settings(log_summary="off"),
    }
    return [
        launcher,
        *where,
        *(flag for name, value in variables.items() for flag in ("-x", f"{name}={value}")),
    ]


class Workplace(Sandbox):
    """Every rank may write to results/, and temporary files have a folder of their own."""

    def __init__(self, folder):
        super().__init__(folder / "work")
        (self.folder / "results").mkdir(parents=True)
        # multiprocessing puts sockets there, and a socket's path has at most 107 bytes.
        self.temporary = Path(tempfile.mkdtemp(prefix="", dir=folder.parent))
        self.env.update(
            QUIET,
            TMPDIR=str(self.temporary),
            KERAS_HOME=str(folder / "keras"),
            **settings(files_shared="results", report_file="report.json"),
        )

    def train(self, launcher, script, *arguments, python=CURRENT, **options):
        backend = "tensorflow" if python == TENSORFLOW else "torch"
        options["env"] = {"KERAS_BACKEND": backend, **options.get("env", {})}
        return self.collect([*launcher, installed(python), SCRIPTS / script, *arguments], **options)

    def collect(self, command, timeout=TIMEOUT, **options):
        for old in (self.folder / "results").iterdir():
            old.unlink()
        outcome = self.run(*command, timeout=timeout, **options)
        outcome.results = [
            json.loads(path.read_text()) for path in sorted((self.folder / "results").iterdir())
        ]
        assert not self.leftovers()
        return outcome

    def leftovers(self):
        return [*self.temporary.glob("*hvdshim*"), *self.folder.glob(".*hvdshim*")]


def cases_in(scripts):
    return [
        name
        for path in sorted(scripts)
        for name in re.findall(r"^@case\ndef (\w+)", path.read_text(), re.MULTILINE)
    ]


def shared_runs(tmp_path_factory):
    """Gives a function that runs a script once for all who ask for the same."""
    failed = set()

    @functools.cache
    def run_once(ranks, python, script, *arguments):
        place = Workplace(tmp_path_factory.mktemp("run"))
        outcome = place.train(distribute(ranks) if ranks else [], script, *arguments, python=python)
        assert len(outcome.results) == (ranks or 1)
        assert "hvdshim" not in outcome.err
        outcome.place = place
        return outcome

    def run_unless_failed(*key):
        assert key not in failed, "the run that this test shares has failed; see the first failure"
        failed.add(key)
        outcome = run_once(*key)
        failed.remove(key)
        return outcome

    return run_unless_failed


def distance(a, b):
    assert a["values"].keys() == b["values"].keys()
    gaps = [
        abs(x - y) for key in a["values"] for x, y in zip(a["values"][key], b["values"][key], strict=True)
    ]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


def assert_same_model(alone, ranks, name, tolerance=1e-7, slack=0.08):
    """`slack` is for the batches that run whole."""
    expected = alone.results[0][name]
    for result in ranks.results:
        assert result[name]["values"] == ranks.results[0][name]["values"]
        assert abs(result[name]["rows"] / expected["rows"] - 1 / len(ranks.results)) < slack
    assert distance(expected, ranks.results[0][name]) < tolerance
