"""bench/compare.py. Nothing here depends on how fast anything ran."""

import json
import sys

import pytest
from conftest import BUILD, LIBRARY, ROOT, TESTHOSTS

COMPARE = [sys.executable, ROOT / "bench/compare.py", "--library", LIBRARY]


def test_alternates_and_pairs(sandbox):
    script = """
        if [ -n "$LD_PRELOAD" ]; then echo shim >>log; echo time step 1
        else echo stock >>log; echo time step 3; fi
    """
    outcome = sandbox.run(*COMPARE, "--runs", 2, "--json", "out/r.json", "sh", "-c", script)
    assert (sandbox.folder / "log").read_text().split() == ["stock", "shim", "shim", "stock"]
    assert "3.00 to 3.00" in outcome.out
    assert "nothing to intercept" in outcome.out
    row = json.loads((sandbox.folder / "out/r.json").read_text())["comparisons"][0]["rows"][0]
    assert (row["name"], row["stock"], row["shim"], row["ratio"]) == ("step", [3, 3], [1, 1], 3)


def test_reaches_ranks_on_other_hosts(sandbox, mpi4):
    sandbox.need_namespaces()
    job = [TESTHOSTS, 2, *mpi4.launcher, "-H", "host1,host2", BUILD / "bench/allreduce", "10x64"]
    sandbox.run(*COMPARE, "--runs", 1, "--set", "fusion.threshold=0", "--json", "r.json", *job)
    report = json.loads((sandbox.folder / "r.json").read_text())["comparisons"][0]["report"]
    assert report["routed"] == report["collectives"] > 0
    assert report["hosts"] == 2


def test_arguments_stay_text(sandbox):
    sandbox.run(*COMPARE, "--runs", 1, "touch", "a b; $(c)")
    assert [path.name for path in sandbox.folder.iterdir()] == ["a b; $(c)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--check", r"loss (\S+)", "sh", "-c", "echo loss ${#LD_PRELOAD}"], "the results differ"),
        (["--check", "loss", "true"], "nothing in the stock run's output matches"),
        (["sh", "-c", "echo broken >&2; exit 3"], "exited with status 3\nbroken"),
        (["--timeout", "1", "sleep", "100"], "did not end in 1 s"),
        (["no-such-program"], "cannot run no-such-program"),
    ],
)
def test_failures(sandbox, arguments, message):
    assert message in sandbox.run(*COMPARE, *arguments, ok=False).err
