"""Real timelines, as Perfetto's trace processor reads them."""

import json
import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BUILD, ROOT, shim, unavailable
from ranks import OLDEST, distribute, installed, settings

HELPERS = ROOT / "tests/observe/perfetto"
STEPS = 5
SLICES = """
    (select pid, thread.name as track, slice.name, ts, dur, depth, slice.arg_set_id from slice
     join thread_track on thread_track.id = track_id join thread using (utid) join process using (upid))
"""
PROCESSES = "select pid, substr(name, 1, 8) from process where pid order by pid"
BOTH_RANKS = [[1, "rank 0 ("], [2, "rank 1 ("]]
# Some events are dropped with no more than an "info".
TROUBLES = """
    select name, value from stats
    where value and (severity != 'info' or name glob '*json*' or name glob '*misplaced*')
"""

UNCHANGED = ['"quoted"', "delete\x7f", '"}},]', "größe 重み", "🙂"]
SHOWN_AS = {
    **{name: name for name in UNCHANGED},
    # In a track's name, Perfetto decodes no escape but the quote's.
    "two\r\nlines\t\b\f": r"two\r\nlines\t\b\f",
    "\x01\x1b": r"\u0001\u001b",
    "back\\slash\\": r"back\u005cslash\u005c",  # a name that ends in \\ would make it hang
    "nul\0": "nul?",
    "lone\ud800": "lone?",
    "x" * 1000: "x" * 200,
    "é" * 99 + "🙂": "é" * 99 + "\ufffd\ufffd",  # cut inside a character
}


@pytest.fixture
def perfetto():
    python = installed(BUILD / "tools/perfetto/bin/python")
    if not shutil.which("node"):
        unavailable("Node.js is not installed")

    def query(place, *queries):
        return json.loads(place.run(python, HELPERS / "query.py", "t.json", *queries, timeout=30).out)

    return query


def test_training_with_awkward_names(workplace, perfetto):
    names = workplace.write("names.json", json.dumps(list(SHOWN_AS)))
    workplace.run(
        *distribute(2),
        installed(OLDEST),
        HELPERS / "train.py",
        names,
        STEPS,
        env=settings(timeline_file="t.json", timeline_mark_cycles="on"),
    )
    troubles, processes, counts, misshapen, sizes, starts = perfetto(
        workplace,
        TROUBLES,
        PROCESSES,
        f"select pid, track, name, count(*) from {SLICES} group by 1, 2, 3",
        f"select * from {SLICES} where dur < 0 or depth > 0",
        f"""select distinct extract_arg(arg_set_id, 'args.bytes') from {SLICES}
            where track = 'fc.weight' and name = 'ALLREDUCE'""",
        "select ts from slice order by ts",
    )
    assert troubles == []
    assert processes == BOTH_RANKS
    assert misshapen == []
    assert sizes == [[4 * 4 * 4]]

    counts = {tuple(key): count for *key, count in counts}
    assert {name for _, _, name in counts} == {"NEGOTIATE_ALLREDUCE", "ALLREDUCE", "CYCLE_START"}
    for pid in 1, 2:
        assert counts[pid, "cycles", "CYCLE_START"] >= STEPS
        for track in "fc.weight", "fc.bias", *SHOWN_AS.values():
            assert counts[pid, track, "NEGOTIATE_ALLREDUCE"] == counts[pid, track, "ALLREDUCE"] == STEPS

    # Every event arrives, at its time. Perfetto reads times as doubles, which costs a part of a microsecond.
    events = json.loads((workplace.folder / "t.json").read_bytes())
    written = sorted(event["ts"] for event in events if event["ph"] in "Bi")
    assert [ts / 1000 for (ts,) in starts] == pytest.approx(written, rel=0, abs=1)


def test_job_that_was_killed(mpi4, perfetto):
    folder = mpi4.sandbox.folder

    def wait_for_the_sixth_call():
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            text = (folder / "t.json").read_text() if (folder / "t.json").exists() else ""
            begun, ended = (text.count(f'"ph":"{phase}"') for phase in "BE")
            if text.count('"name":"ALLREDUCE"') == 10 and begun == ended + 1:
                return
            time.sleep(0.05)

    noting_pid = ["sh", "-c", 'echo $$ >>pids; exec "$@"', "sh"]
    job = [*shim(timeline_file="t.json"), *noting_pid, mpi4.program("faulty"), "stuck", "blocking", 10]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(mpi4.run, 2, *job, ok=False, timeout=60)
        wait_for_the_sixth_call()
        assert not running.done(), running.result().err
        # Both stop first, so that neither sees the other go and tidies up.
        for number in signal.SIGSTOP, signal.SIGKILL:
            for pid in (folder / "pids").read_text().split():
                os.kill(int(pid), number)
        assert running.result().status == 128 + signal.SIGKILL

    troubles, processes, finished, unfinished = perfetto(
        mpi4.sandbox,
        TROUBLES,
        PROCESSES,
        f"select pid, count(*) from {SLICES} where name = 'ALLREDUCE' and dur >= 0 group by pid order by pid",
        f"select pid, name from {SLICES} where dur = -1",
    )
    assert troubles == []
    assert processes == BOTH_RANKS
    assert finished == [[1, 5], [2, 5]]
    assert unfinished == [[1, "NEGOTIATE_ALLREDUCE"]]
