"""What the timeline holds. test_perfetto.py loads it."""

import collections
import json

import pytest
from conftest import BUILD, shim
from test_stalls import gloo


def slices_of(path):
    """For each rank, (track, event, begin, end)."""
    events = json.loads(path.read_text())
    names = {event["tid"]: event["args"]["name"] for event in events if event.get("name") == "thread_name"}
    begun, found = {}, collections.defaultdict(list)
    for event in sorted((event for event in events if event["ph"] in "BE"), key=lambda event: event["ts"]):
        if event["ph"] == "B":
            assert begun.setdefault(event["tid"], event) is event
        else:
            begin = begun.pop(event["tid"])
            found[event["pid"] - 1].append((names[event["tid"]], begin["name"], begin["ts"], event["ts"]))
    assert not begun
    return found


def assert_on_one_clock(found, calls):
    """No rank's call can end before another's has begun."""
    ends = [[end for _, name, _, end in own if name == "ALLREDUCE"] for own in found.values()]
    assert [len(own) for own in ends] == [calls] * len(found)
    begins = [[begin for _, name, begin, _ in own if name == "NEGOTIATE_ALLREDUCE"] for own in found.values()]
    assert all(max(first) < min(last) + 20_000 for first, last in zip(zip(*begins), zip(*ends), strict=True))


@pytest.mark.parametrize(
    ("mode", "style"), [("route", "nonblocking"), ("route", "blocking"), ("watch", "blocking")]
)
def test_two_hosts_whose_clocks_differ(mpi4, mode, style):
    flags = shim(
        f"{BUILD}/libhvdshim.so:{BUILD}/tests/libwrong_clock.so:{BUILD}/tests/libmain_thread_only.so",
        timeline_file="deep/t.json",
        intercept_mpi=mode,
        stall_shared_dir="/nowhere",
    )
    mpi4.run([2, 1], *flags, mpi4.program("faulty"), "none", style, 10)
    found = slices_of(mpi4.sandbox.folder / "deep/t.json")
    assert sorted(found) == [0, 1, 2]
    assert_on_one_clock(found, 6)
    assert [path.name for path in mpi4.sandbox.folder.iterdir() if path.name.startswith(".")] == []


def test_gloo_on_two_hosts(mpi4):
    outcome = gloo(mpi4, [1, 1], "slow", ok=True, timeline_file="t.json")
    assert_on_one_clock(slices_of(mpi4.sandbox.folder / "t.json"), 4)
    assert outcome.report["awaited_rank"] == 1


def test_horovods_variables_and_cycle_marks(mpi4):
    variables = ["-x", "HOROVOD_TIMELINE=100%r.json", "-x", "HOROVOD_TIMELINE_MARK_CYCLES=1"]
    outcome = mpi4.run(2, *shim(), *variables, mpi4.program("faulty"), "none", "nonblocking", 10)
    events = json.loads((mpi4.sandbox.folder / "100%r.json").read_text())
    assert sum(event.get("name") == "CYCLE_START" for event in events) == 2 * outcome.report["agreements"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/dev/full", "No space left"), ("pipe", "No such device"), ("/proc/none/t", "No such file")],
)
def test_a_file_that_cannot_be_written_stops_nothing(mpi4, path, cause):
    mpi4.sandbox.run("mkfifo", "pipe")
    outcome = mpi4.run(2, *shim(timeline_file=path), mpi4.program("faulty"), "none", "blocking", 10)
    assert outcome.err.count("cannot write the timeline") == 1 and cause in outcome.err
    assert outcome.out.count("finished") == 2
