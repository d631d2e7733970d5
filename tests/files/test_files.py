"""The working folder ends as one process leaves it, and every rank sees what one process sees."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from commands import MPIRUN
from conftest import BUILD, ROOT, TESTHOSTS
from ranks import Workplace, distance, distribute, mpirun, settings

STATIC_TOOL = BUILD / "tests/static_tool"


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


@contextlib.contextmanager
def outsider(place):
    command = [sys.executable, "-S", ROOT / "tests/files/programs/outsider.py"]
    with subprocess.Popen(
        command, cwd=place.folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        yield
    for name in ("live", "requests"):
        shutil.rmtree(place.folder / name)


def walk_both(pair, launcher, seed, *options, rounds=2, steps=300):
    """Each round starts among the files that the last has left."""
    for round_ in range(rounds):
        results = []
        for place, start in zip(pair, ([], launcher)):
            folder = place.folder / "results"
            walk = [
                sys.executable,
                "-S",
                ROOT / "tests/files/programs/walk.py",
                100 * seed + round_,
                steps,
                folder,
            ]
            with outsider(place):
                outcome = place.run(*start, *walk, STATIC_TOOL, *options)
            assert "hvdshim" not in outcome.err
            results += [json.loads(path.read_text()) for path in sorted(folder.iterdir())]
        assert contents(pair[0].folder) == contents(pair[1].folder)
        steps_of, glimpses_of = zip(*results)
        for at, outcomes in enumerate(zip(*steps_of)):
            assert outcomes == outcomes[:1] * 4, repr(steps_of[0][max(at - 40, 0) : at])
        assert glimpses_of[1] == glimpses_of[2] == glimpses_of[3]
        assert 0.1 < steps_of[0].count("failed") / steps < 0.9
        assert not pair[1].leftovers()


MIXES = {"world": ["outside", "children"], "threads": ["threads", "children"]}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("late", ["nobody", 0, 1])
def test_random_operations(pair, mix, late):
    walk_both(pair, distribute(3), len(mix) + len(str(late)), *MIXES[mix], f"late={late}")


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(int(os.environ.get("HVD_TEST_SEEDS", 20))))
@pytest.mark.parametrize("mix", MIXES)
def test_random_operations_with_many_seeds(pair, mix, seed):
    walk_both(pair, distribute(3), 100 + seed, *MIXES[mix], rounds=1, steps=150)


def test_random_operations_with_batches_of_their_own(pair):
    """Under Horovod's partitions every change is made in the layers."""
    pair[1].env.update(settings(data_partition="alternate"))
    walk_both(pair, distribute(3), 6, "children", "late=1")


@pytest.mark.parametrize("option", ["outside", "threads"])
def test_random_operations_under_sanitizers(pair, option):
    runtime = pair[1].run("cc", "-print-file-name=libasan.so").out.strip()
    sanitized = ["env", f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0", BUILD / "asan/hvdshim"]
    walk_both(pair, [*sanitized, *distribute(3)[1:]], 7, option)


@pytest.mark.parametrize("mix", MIXES)
def test_random_operations_on_two_hosts(pair, mix):
    pair[1].need_namespaces()
    launcher = [TESTHOSTS, 2, *mpirun(MPIRUN, "-H", "host1:1,host2:2", "-np", 3)]
    walk_both(pair, launcher, 8, *MIXES[mix], rounds=1)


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
