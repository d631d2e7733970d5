"""The working folder ends as one process leaves it, and every rank sees what one process sees."""

import json
import os
import re
import sys

import pytest
from conftest import BUILD, ROOT, TESTHOSTS, thorough
from harness import MPIRUN
from ranks import Workplace, distance, distribute, mpirun, settings


def contents(folder, exact=True):
    def read(path):
        if path.is_symlink():
            return os.readlink(path)
        if path.is_dir():
            return None
        return path.read_bytes() if exact or path.suffix in (".log", ".csv") else path.stat().st_size

    paths = [
        path for path in folder.rglob("*") if path.parent.name != "results" and path.name != "report.json"
    ]
    return sorted(
        (re.sub(r"tfevents.*", "", str(path.relative_to(folder))), repr(read(path))) for path in paths
    )


@pytest.fixture
def pair(tmp_path):
    return Workplace(tmp_path / "alone"), Workplace(tmp_path / "ranks")


@pytest.mark.thorough
def test_a_script_that_keeps_files(pair):
    """It runs twice, and the second time resumes among the files of the first."""
    for place in pair:
        (place.folder / "runs").mkdir()
    for late in (0, 1):
        alone, ranks = (
            place.train(launcher, "housekeeping.py", late)
            for place, launcher in zip(pair, ([], distribute(3)))
        )
        assert contents(pair[0].folder, exact=False) == contents(pair[1].folder, exact=False)
        assert (alone.out, len(ranks.results)) == (ranks.out, 3)
        for result in ranks.results:
            assert result["run"]["read back"] == alone.results[0]["run"]["read back"]
            assert distance(result["run"], alone.results[0]["run"]) < 1e-7
    assert "epoch 5" in ranks.out


def walk_both(pair, launcher, seed, *late, rounds=4):
    """Each round starts among the files that the last has left."""
    for round_ in range(rounds):
        results = []
        for place, start in zip(pair, ([], launcher)):
            folder = place.folder / "results"
            place.run(
                *start,
                sys.executable,
                "-S",
                ROOT / "tests/file_walk.py",
                100 * seed + round_,
                300,
                folder,
                *late,
            )
            results += [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
        for at, outcomes in enumerate(zip(*results)):
            assert outcomes == outcomes[:1] * 4, results[0][max(at - 12, 0) : at]
        assert 40 < results[0].count("failed") < 270
        assert contents(pair[0].folder) == contents(pair[1].folder)
        assert not pair[1].leftovers()


@pytest.mark.parametrize("late", [(), (0,), (1,)], ids=["together", "rank-0-late", "rank-1-late"])
@pytest.mark.parametrize("seed", thorough(range(3), 0, 1))
def test_random_operations(pair, seed, late):
    walk_both(pair, distribute(3), seed, *late)


def test_random_operations_under_sanitizers(pair):
    runtime = pair[1].run("cc", "-print-file-name=libasan.so").out.strip()
    sanitized = ["env", f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0", BUILD / "asan/hvdshim"]
    walk_both(pair, [*sanitized, *distribute(3)[1:]], 7)


def test_random_operations_on_two_hosts(pair):
    pair[1].need_namespaces()
    walk_both(pair, [TESTHOSTS, 2, *mpirun(MPIRUN, "-H", "host1:1,host2:2", "-np", 3)], 8, rounds=2)


def test_other_ranks_change_nothing_real(workplace):
    workplace.write("old/file", "old")
    before = contents(workplace.folder)
    script = """[ "$HVDSHIM_RANK" = 0 ] && exit; set -e
        echo new >>old/file; chmod 600 old/file; sed -i s/old/older/ old/file
        ln old/file link; cp -a old copy; mv old moved
        tar cf all.tar moved; rm -r moved; tar xf all.tar; mkfifo pipe; d=$(mktemp -d -p .); touch "$d/x"
        echo 'int main(void) { return 0; }' >a.c; cc a.c; ./a.out
        find . -name file | sort | xargs cat >results/seen"""
    workplace.run(*distribute(2), "bash", "-c", script)
    assert (workplace.folder / "results/seen").read_text() == "oldernew\n" * 2
    assert contents(workplace.folder) == before
    assert (workplace.folder / "old/file").stat().st_mode & 0o777 == 0o644


def test_a_file_is_not_rewritten_under_its_reader(workplace):
    workplace.write("file", "old")
    script = """if [ "$HVDSHIM_RANK" = 0 ]; then until [ -e results/open ]; do sleep 0.01; done
            echo new >file
        else exec 3<file; touch results/open; sleep 0.5; cat <&3 >results/seen; fi"""
    workplace.run(*distribute(2), "bash", "-c", script)
    assert [(workplace.folder / name).read_text() for name in ("file", "results/seen")] == ["new\n", "old"]


def test_shared_folders_and_locks_do_not_leak(workplace):
    workplace.write("file", "old")
    script = """if [ "$HVDSHIM_RANK" = 0 ]; then until [ -e results/held ]; do sleep 0.01; done
            flock -n other touch results/free; touch results/done; ! echo 2>/dev/null >new/
        else ln -s ../file results/link; echo new >results/link; echo new >results/../leak
            exec 3<results/../other; flock 3; touch results/held
            until [ -e results/done ]; do sleep 0.01; done; fi"""
    workplace.write("other", "")
    workplace.run(*distribute(2), "bash", "-c", script)
    assert contents(workplace.folder) == [("file", "b'old'"), ("other", "b''"), ("results", "None")]
    assert (workplace.folder / "results/free").exists()


def test_a_bad_scratch_folder_is_named(workplace):
    outcome = workplace.run(*distribute(2), "true", env=settings(files_scratch_dir="/proc/none"), ok=False)
    assert "/proc/none: No such file or directory; set scratch_dir in [files]" in outcome.err


def test_ranks_move_the_same_trees_at_once(workplace):
    for number in range(600):
        (workplace.folder / f"old{number}/a/b").mkdir(parents=True)
        (workplace.folder / f"old{number}/a/b/c").write_text("kept")
    script = """
import mmap, os, time
rank = int(os.environ["HVDSHIM_RANK"])
with open("results/turns", "r+b") as file:
    turns = memoryview(mmap.mmap(file.fileno(), 8)).cast("i")
for number in range(600):
    turns[rank] = number + 1
    while turns[1 - rank] <= number:
        os.sched_yield()
    until = time.perf_counter() + (number % 50) * 2e-5 * (rank == number // 50 % 2)
    while time.perf_counter() < until:
        pass
    try:
        os.rename(f"old{number}", f"new{number}")
        assert open(f"new{number}/a/b/c").read() == "kept" and not os.path.exists(f"old{number}")
    except BaseException:
        turns[rank] = 1000
        raise
"""
    (workplace.folder / "results/turns").write_bytes(bytes(8))
    workplace.run(*distribute(2), sys.executable, "-c", script)
    assert len(list(workplace.folder.glob("new*/a/b/c"))) == 600
