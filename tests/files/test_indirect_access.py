"""Ways to a file other than its name: inherited descriptors, links in /proc, syscall(), libc's walks."""

import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from ranks import distribute

PRELUDE = """
import ctypes, json, os, tempfile, threading, time
libc, rank = ctypes.CDLL(None), int(os.environ.get("HVDSHIM_RANK", 0))
def report(seen):
    json.dump(seen, open(f"results/{rank}.json", "w"))
"""


def seen_on_ranks(workplace, text, ranks=3):
    launcher = distribute(ranks) if ranks else []
    outcome = workplace.collect([*launcher, sys.executable, "-S", "-c", PRELUDE + text], timeout=60)
    assert "hvdshim" not in outcome.err
    return outcome.results


def in_shell(workplace, line, script, **options):
    return workplace.run("bash", "-c", line, "bash", *distribute(3), "bash", "-c", script, **options)


def results(workplace):
    return [path.read_text() for path in sorted((workplace.folder / "results").iterdir())]


def test_inherited_files_are_read_by_all_and_written_once(workplace):
    workplace.write("input", "1\n2\n3\n")
    workplace.write("both", "a\nb\n")
    script = 'echo once >&3; read -u 5 a; echo c >&5; { cat <&4; echo $a; } >"results/$HVDSHIM_RANK"'
    in_shell(workplace, '{ read -u 4; "$@"; } 3>>log 4<input 5<>both', script)
    assert results(workplace) == ["2\n3\na\n"] * 3
    assert [(workplace.folder / name).read_text() for name in ("log", "both")] == ["once\n", "a\nc\n"]


def test_every_rank_reads_all_of_a_pipe_that_the_command_names(workplace):
    in_shell(workplace, '"$@" <(seq 100000)', 'wc -l <"$0" >"results/$HVDSHIM_RANK"')
    assert results(workplace) == ["100000\n"] * 3


def test_a_pipe_that_a_variable_names_as_zsh_does(workplace):
    script = 'wc -l <"$DATA" >"results/$HVDSHIM_RANK"'
    in_shell(workplace, 'DATA=/proc/self/fd/7 "$@" 7< <(seq 9)', script)
    assert results(workplace) == ["9\n"] * 3


def test_another_pipe_is_left_for_the_shell_and_never_split(workplace):
    assert in_shell(workplace, '{ "$@"; cat <&3; } 3< <(seq 2)', "true").out == "1\n2\n"
    assert "[rank 1] cat" in in_shell(workplace, '"$@" 3< <(seq 2)', "cat <&3", ok=False).err


@pytest.mark.parametrize(
    "path",
    [
        "f'/proc/self/fd/{reader}'",
        "f'/dev/fd/{folder}/log'",
        "'/proc/self/cwd/log'",
        "'/proc/self/root' + log",
    ],
)
def test_writing_through_a_link_in_proc(workplace, path):
    workplace.write("log", "old")
    text = f"""
log = os.path.abspath("log")
reader, folder = os.open(log, os.O_RDONLY), os.open(".", os.O_RDONLY)
with open({path}, "a") as file:
    file.write(" new")
report(open(log).read())"""
    assert seen_on_ranks(workplace, text) == ["old new"] * 3
    assert (workplace.folder / "log").read_text() == "old new"


def test_calls_through_syscall(workplace):
    openat, mkdirat = {"x86_64": (257, 258), "aarch64": (56, 34)}[os.uname().machine]
    text = f"""
made = libc.syscall({mkdirat}, -100, b"out", 0o755)
os.write(libc.syscall({openat}, -100, b"out/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), b"once")
report(made)"""
    assert seen_on_ranks(workplace, text) == [0] * 3
    assert (workplace.folder / "out/log").read_text() == "once"


def test_libc_searches_and_removes_a_folder_that_only_this_rank_has(workplace):
    text = """
os.chdir(home := tempfile.mkdtemp())
os.makedirs("tree/empty"); open("tree/a.pt", "w").close(); os.symlink("a.pt", "tree/b.pt")
found, entries, visits = (ctypes.c_size_t * 16)(), ctypes.POINTER(ctypes.c_void_p)(), []
libc.glob64(b"t*/*.pt", 0, None, found)
count = libc.scandir(b"tree", ctypes.byref(entries), None, libc.alphasort)
names = [ctypes.string_at(entries[at] + 19).decode() for at in range(count)]
@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_int))
def remove(path, status, kind, position):
    visits.append([path.decode(), kind, position[0], position[1]])
    return libc.remove(path)
seen = [found[0], names, libc.nftw(b"tree/", remove, 8, 9), sorted(visits), os.listdir()]
os.chdir(start); report(seen)"""
    (alone,) = seen_on_ranks(workplace, f"start = os.getcwd(){text}", ranks=0)
    assert alone[0] == 2 and len(alone[3]) == 4
    assert seen_on_ranks(workplace, f"start = os.getcwd(){text}") == [alone] * 3


def test_each_rank_has_its_own_named_semaphore(workplace):
    name = f"test-{uuid.uuid4()}"
    text = f"""
libc.sem_open.restype = ctypes.c_void_p
semaphore = ctypes.c_void_p(libc.sem_open(b"/{name}", os.O_CREAT | os.O_EXCL, 0o600, 1))
report(bool(semaphore) and [libc.sem_trywait(semaphore), libc.sem_trywait(semaphore)])"""
    try:
        assert seen_on_ranks(workplace, text) == [[0, -1]] * 3
        assert [path.name for path in Path("/dev/shm").glob(f"sem.{name}*")] == [f"sem.{name}"]
    finally:
        Path(f"/dev/shm/sem.{name}").unlink(missing_ok=True)


def descendants(pid):
    children = [
        int(word)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for word in path.read_text().split()
    ]
    return [pid, *(below for child in children for below in descendants(child))]


def test_the_next_job_removes_what_a_killed_one_has_left(workplace):
    """A scheduler kills every process of a job at once. A job that still runs keeps its folders."""
    command = [*map(str, distribute(2)), "sh", "-c", "exec sleep 100"]
    with subprocess.Popen(command, cwd=workplace.folder, env=workplace.env) as job:
        deadline = time.monotonic() + 60
        while sum((left / "host").is_symlink() for left in workplace.leftovers()) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        held = workplace.leftovers()
        try:
            workplace.run(*distribute(2), "true")
            assert workplace.leftovers() == held
        finally:
            processes = descendants(job.pid)
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in processes:
                    os.kill(pid, number)
    assert workplace.leftovers() == held
    while workplace.leftovers():  # the killed processes may take a moment to let go of their locks
        assert time.monotonic() < deadline
        workplace.run(*distribute(2), "true")
