"""Jobs that go wrong must say why and end."""

import re

import pytest
from conftest import TESTHOSTS, shim

# Open MPI 5 gives the first program's -x to all.
UNLOADED = ["env", "-u", "LD_PRELOAD"]
STYLES = pytest.mark.parametrize("style", ["blocking", "nonblocking"])
PLACES = pytest.mark.parametrize(
    "ranks", [2, pytest.param([1, 1], marks=pytest.mark.thorough), [1, 2]], ids=str
)


@pytest.mark.parametrize("bare", [0, 2])
def test_only_some_ranks_preloaded(mpi, bare):
    words = []
    for rank in range(4):
        flags = UNLOADED if rank == bare else shim(launch_start_timeout="2s")
        words += [":", "-np", 1, *flags, mpi.program("faulty"), "none", "nonblocking", 1]
    outcome = mpi.run(1, *words[3:], ok=False, timeout=60)
    who = "some rank" if mpi.major == "mpich" else f"rank {bare}"
    assert re.search(rf"{who} has not answered in .* it is not preloaded", outcome.err)
    assert "finished" not in outcome.out


def test_a_rank_without_the_shim_receives_nothing_of_ours(mpi):
    program = [mpi.program("legal"), "receive_anything"]
    outcome = mpi.run(
        1, *shim(launch_start_timeout="1s"), *program, ":", "-np", 1, *UNLOADED, *program, ok=False
    )
    assert f"{'some rank' if mpi.major == 'mpich' else 'rank 1'} has not answered" in outcome.err
    assert "received" not in outcome.out


@STYLES
@PLACES
@pytest.mark.parametrize(
    ("fault", "count"), [("count", 10), ("count", 100_000), ("type", 100_000), ("op", 10)]
)
def test_disagreement(mpi4, ranks, style, fault, count):
    outcome = mpi4.run(ranks, *shim(), mpi4.program("faulty"), fault, style, count, ok=False, timeout=60)
    other = {"count": "2097152 x f32, sum", "type": f"{count} x i32, sum", "op": f"{count} x f32, max"}[fault]
    line = re.search("ranks disagree.*", outcome.err)[0]
    assert f"({count} x f32, sum)" in line
    assert f"({other})" in line
    assert "finished" not in outcome.out


@STYLES
def test_disagreement_that_some_ranks_ignore_ends_the_wait_of_the_others(mpi4, style):
    flags = shim(stall_warn_after="300ms")
    outcome = mpi4.run([1, 1, 1], *flags, mpi4.program("faulty"), "ignored", style, 10, ok=False, timeout=25)
    assert "ranks disagree" in outcome.err and ", where it has failed" in outcome.err


@STYLES
def test_rank_that_leaves_early(mpi, style):
    outcome = mpi.run(3, *shim(), mpi.program("faulty"), "leaves", style, 10, ok=False, timeout=60)
    assert "for rank 2, which has exited" in outcome.err


@STYLES
def test_dead_rank_that_the_launcher_overlooks(mpi4, style):
    wrapper = ["sh", "-c", '"$@"; sleep 100', "sh"]
    outcome = mpi4.run(
        2, *shim(), *wrapper, mpi4.program("faulty"), "killed", style, 10, ok=False, timeout=60
    )
    assert "for rank 1, which has exited" in outcome.err


@PLACES
def test_call_that_is_never_waited_for_does_not_hold_up_the_end(mpi4, ranks):
    outcome = mpi4.run(ranks, *shim(), mpi4.program("faulty"), "forgets", "nonblocking", 10, timeout=60)
    assert "without having waited for 1 nonblocking" in outcome.err


def test_killed_job_leaves_nothing(mpi4, sandbox):
    """Every rank gets SIGKILL. Open MPI's own files are kept out of the picture by using TCP."""
    sandbox.need_namespaces()
    script = """
        "$@" >/dev/null 2>&1 &
        until [ "$(grep -ls memfd:hvdshim /proc/[0-9]*/maps | wc -l)" = 2 ]; do sleep 0.1; done
        kill -9 $(grep -ls memfd:hvdshim /proc/[0-9]*/maps | cut -d/ -f3)
        wait
        ls -A /dev/shm; grep -ls memfd:hvdshim /proc/[0-9]*/maps; ls -l /proc/[0-9]*/fd 2>&1 | grep hvdshim-
        find "$TMPDIR" -iname '*hvdshim*'; echo end
    """
    job = [
        *mpi4.launcher,
        "--mca",
        "btl",
        "self,tcp",
        "-np",
        2,
        *shim(),
        mpi4.program("faulty"),
        "stuck",
        "blocking",
        10,
    ]
    # Inside, /proc shows only the processes that this script started.
    assert sandbox.run(TESTHOSTS, 1, "sh", "-c", script, "sh", *job, timeout=60).out == "end\n"
    assert not list(sandbox.folder.iterdir())
