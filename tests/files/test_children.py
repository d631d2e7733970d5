"""A rank's children stay in its view, whatever their environment and however they are linked."""

import signal
import sys

import pytest
from conftest import BUILD
from ranks import distribute

STATIC_TOOL = BUILD / "tests/static_tool"
CLEAR = "rm -rf out; mkdir out; echo made >out/draft; mv out/draft out/made"
STARTS = {
    "subprocess": "subprocess.run(CLEAR, shell=True, env={'PATH': os.defpath}, check=True)",
    "posix_spawn": "os.waitpid(os.posix_spawnp('sh', ['sh', '-c', CLEAR], {}), 0)",
    "env -i": "subprocess.run(['env', '-i', 'sh', '-c', CLEAR], check=True)",
    "system": "os.environ.clear(); os.system(CLEAR)",
    "popen": "os.environ.clear(); libc.pclose(ctypes.c_void_p(libc.popen(CLEAR.encode(), b'r')))",
    "execle": "os.wait() if os.fork() else libc.execle(b'/bin/sh', b'sh', b'-c', CLEAR.encode(), None, None)",
    "a static program": "subprocess.run([TOOL, 'exec', '/bin/sh', '-c', CLEAR], env={}, check=True)",
    "a static one with our variables": "subprocess.run([TOOL, 'exec', '/bin/sh', '-c', CLEAR], check=True)",
}


@pytest.mark.parametrize("start", STARTS)
def test_a_late_ranks_child_leaves_the_real_output_alone(workplace, start):
    script = f"""
import ctypes, os, subprocess, time
CLEAR, TOOL, rank = {CLEAR!r}, {str(STATIC_TOOL)!r}, os.environ["HVDSHIM_RANK"]
libc = ctypes.CDLL(None); libc.popen.restype = ctypes.c_void_p
time.sleep(0.2 * int(rank))
{STARTS[start]}
open("out/log", "w").write("trained")
open(f"results/{{rank}}.json", "w").write(str(len(os.listdir("out"))))"""
    workplace.write("out/old", "")
    assert workplace.collect([*distribute(2), sys.executable, "-S", "-c", script]).results == [2, 2]
    assert {path.name: path.read_text() for path in (workplace.folder / "out").iterdir()} == {
        "made": "made\n",
        "log": "trained",
    }


def test_what_only_another_rank_starts_changes_nothing_real(workplace):
    workplace.write("file", "old")
    script = f"""[ "$HVDSHIM_RANK" = 0 ] && exit; set -e
        env -i {STATIC_TOOL} a file er; {STATIC_TOOL} mkdir new; {STATIC_TOOL} rename file new/f
        env -i /bin/mv new newer; cp {STATIC_TOOL} tool; ./tool list newer >results/seen
        cat newer/f >>results/seen"""
    workplace.run(*distribute(2), "bash", "-c", script)
    assert sorted((workplace.folder / "results/seen").read_text().splitlines()) == [". -1", "f 5", "older"]
    assert sorted(path.name for path in workplace.folder.iterdir()) == ["file", "results"]
    assert (workplace.folder / "file").read_text() == "old"


@pytest.mark.parametrize("through", [[], [STATIC_TOOL, "exec"]], ids=["directly", "through a static program"])
def test_a_child_has_the_environment_that_it_was_given(workplace, through):
    outcome = workplace.run(
        *distribute(2), "env", "-i", "A=1", "LD_PRELOAD=libm.so.6", *through, "/usr/bin/env"
    )
    assert sorted(outcome.out.split()) == ["A=1", "LD_PRELOAD=libm.so.6"]


def test_a_static_program_keeps_its_id_signals_and_status(workplace):
    script = f"""
import os, signal, subprocess
child = subprocess.Popen([{str(STATIC_TOOL)!r}, "show", "/dev/stdin"], stdin=subprocess.PIPE)
while os.path.basename(os.readlink(f"/proc/{{child.pid}}/exe")) != "static_tool":
    pass
child.send_signal(signal.SIGSTOP); stopped = os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
child.send_signal(signal.SIGCONT); child.terminate()
failed = subprocess.run([{str(STATIC_TOOL)!r}, "show", "missing"]).returncode
open(f"results/{{os.environ['HVDSHIM_RANK']}}.json", "w").write(str([int(stopped), child.wait(), failed]))"""
    results = workplace.collect([*distribute(2), sys.executable, "-S", "-c", script]).results
    assert results == [[1, -signal.SIGTERM, 1]] * 2


def test_where_it_cannot_be_traced_it_can_only_read(workplace):
    """A process has only one tracer, and here that is strace."""
    workplace.write("file", "old")
    script = f"""[ "$HVDSHIM_RANK" = 0 ] && exit
        strace -f -o /dev/null sh -c '{STATIC_TOOL} show file; {STATIC_TOOL} w file new' >results/seen
        true"""
    outcome = workplace.run(*distribute(2), "bash", "-c", script)
    assert (workplace.folder / "file").read_text() == "old"
    assert (
        workplace.folder / "results/seen"
    ).read_text() == "old" or "neither ptrace nor Landlock" in outcome.err


def test_each_rank_ends_its_own_child_by_a_pid_file(workplace):
    script = """set -e; sleep 1000 & echo $! >monitor.pid
        touch trained; kill "$(cat monitor.pid)"; wait; echo 1 >"results/$HVDSHIM_RANK.json" """
    assert workplace.collect([*distribute(3), "bash", "-c", script], timeout=60).results == [1] * 3


def test_each_traced_process_has_its_own_umask(workplace):
    workplace.run(
        *distribute(2),
        "env",
        "-i",
        STATIC_TOOL,
        "exec",
        "/bin/sh",
        "-c",
        "umask 077; (umask 0; :>open); :>secret",
    )
    assert [(workplace.folder / name).stat().st_mode & 0o777 for name in ("open", "secret")] == [0o666, 0o600]


def test_children_stay_paired_after_calls_that_differ(workplace):
    """A fork server's socket has a random name, and lies elsewhere on other ranks."""
    script = """
import multiprocessing, os, subprocess, sys
if __name__ == "__main__":
    for _ in range(2):
        (child := multiprocessing.get_context("forkserver").Process(target=int)).start()
        child.join()
    command = [sys.executable, "-c", "import json, os; print(os.stat('.').st_mtime_ns)"]
    open(f"results/{os.environ['HVDSHIM_RANK']}.json", "wb").write(subprocess.check_output(command))"""
    outcome = workplace.collect([*distribute(2), sys.executable, workplace.write("script.py", script)])
    assert outcome.results[0] == outcome.results[1] and "hvdshim" not in outcome.err
