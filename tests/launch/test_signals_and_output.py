"""Output, signals, exit statuses and leftovers: with forked ranks, and through mpirun and a real sshd."""

import json
import re
import sys

import pytest
from conftest import PLACES, ROOT, thorough
from ranks import HVDSHIM, settings

DRIVER = ROOT / "tests/support/drive_launcher.py"
EVERYWHERE = pytest.mark.parametrize("place", PLACES, indirect=True)
STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z "


def run(place, *command, **options):
    return place.run(*place.rig, *place.launch, *command, **options)


def drive(place, action, *command):
    """See drive_launcher.py."""
    return json.loads(place.run(*place.rig, sys.executable, DRIVER, action, *place.launch, *command).out)


def lines(text):
    return sorted(line for line in text.splitlines() if "plm:ssh: Warning" not in line)


def test_arguments_and_variables_arrive_unchanged(place):
    words = ["a b", "it's", '"$HOME" `x` \\', "", ":", "-mca", "--", "%41+", "two\nlines", "é*"]
    value = "x=1; y='2' $z,\n*"
    show = "import json, os, sys; print(json.dumps([os.environ['ODD'], os.getcwd(), *sys.argv[1:]]))"
    outcome = run(place, "--tag-output", sys.executable, "-c", show, *words, env={"ODD": value})
    expected = json.dumps([value, str(place.folder), *words])
    assert lines(outcome.out) == [f"[rank {rank}] {expected}" for rank in range(3)]


def test_rank_0_speaks_and_the_others_only_complain(place):
    script = r'printf "out $HVDSHIM_RANK"; [ $HVDSHIM_RANK = 0 ] || printf "\r50%%\r99%%\nbad\n" >&2'
    outcome = run(place, "sh", "-c", script)
    assert (outcome.out, lines(outcome.err)) == ("out 0", ["[rank 1] bad", "[rank 2] bad"])


def test_times_and_files(place):
    script = 'echo "out $HVDSHIM_RANK"; echo "err $HVDSHIM_RANK" >&2; printf unended'
    flags = ["--tag-output", "--prefix-output-with-timestamp", "--output-filename", "my logs/100%"]
    outcome = run(place, *flags, "sh", "-c", script)
    for rank in range(3):
        folder = place.folder / f"my logs/100%/rank.{rank}"
        assert re.fullmatch(f"{STAMP}out {rank}\n{STAMP}unended", (folder / "stdout").read_text())
        assert re.fullmatch(f"{STAMP}err {rank}\n", (folder / "stderr").read_text())
        assert re.search(rf"^{STAMP}\[rank {rank}\] unended$", outcome.out, re.MULTILINE)
        assert re.search(rf"^{STAMP}\[rank {rank}\] err {rank}$", outcome.err, re.MULTILINE)


@EVERYWHERE
def test_the_first_failure_is_told_through_a_flood(place):
    script = """
        seq 30000 >&2
        case $HVDSHIM_RANK in
        2) echo "the cause" >&2; touch results/failing; exit 7 ;;
        1) exec sleep 100 ;;
        0) until [ -e results/failing ]; do sleep 0.1; done; sleep 1; exit 3 ;;
        esac"""
    outcome = run(place, "sh", "-c", script, ok=False, timeout=25)
    host = " (host2)" * place.is_remote
    last = "".join(f"    {line}\n" for line in [*range(29992, 30001), "the cause"])
    assert outcome.status == 7
    assert outcome.err.endswith(f"hvdshim: rank 2{host} failed with status 7. Its last lines:\n{last}")
    assert "\036" not in outcome.err
    assert not place.leftovers()


CATCHER = """
import os, signal, sys, time
def note(number, _):
    time.sleep(float(sys.argv[1]))
    open(f"results/got-{os.environ['HVDSHIM_RANK']}", "a").write(signal.Signals(number).name)
    sys.exit(0)
for name in "INT", "TERM", "HUP", "USR1":
    signal.signal(getattr(signal, "SIG" + name), note)
open(f"results/ready-{os.environ['HVDSHIM_RANK']}", "w").close()
time.sleep(100)
"""


@pytest.mark.parametrize(("name", "saving"), [("TERM", 2.5), ("INT", 0), ("HUP", 0), ("USR1", 0)])
def test_signals_reach_every_rank(place, name, saving):
    """mpirun alone would kill the ranks a second after SIGTERM."""
    seen = drive(place, name, sys.executable, "-c", CATCHER, saving)
    assert (seen["status"], lines(seen["err"]), seen["left"]) == (0, [], [])
    assert [path.read_text() for path in place.folder.glob("results/got-*")] == [f"SIG{name}"] * 3


def test_sigterm_reaches_a_program_behind_a_wrapper(place):
    seen = drive(place, "TERM", "sh", "-c", '"$@"; true', "sh", sys.executable, "-c", CATCHER, 1)
    assert (seen["status"], seen["left"]) == (143, [])
    assert [path.read_text() for path in place.folder.glob("results/got-*")] == ["SIGTERM"] * 3


@EVERYWHERE
def test_nothing_outlives_a_killed_launcher(place):
    script = "trap '' TERM; echo x >file; (setsid sleep 100 &); sleep 100 & "
    script += "touch results/ready-$HVDSHIM_RANK; wait"
    seen = drive(place, "KILL", "sh", "-c", script)
    assert (seen["status"], seen["left"], seen["files"]) == (-9, [], [])
    assert seen["most"] >= 12
    assert not place.leftovers()


def test_a_terminal(place):
    script = """
        [ $HVDSHIM_RANK = 0 ] && [ -t 1 ] && printf "name? " && read -r name && echo "hello $name"
        trap 'echo saved; exit' INT; touch results/ready-$HVDSHIM_RANK; sleep 100"""
    seen = drive(place, "terminal", "bash", "-c", script)
    assert (seen["status"], seen["left"]) == (0, [])
    assert re.search(r"name\? you\s+hello you\s+\^Csaved", seen["out"])


def test_accelerate_tags_every_rank(workplace):
    command = [HVDSHIM, "run", "-np", 2, "echo", "hello"]
    assert lines(workplace.run(*command).out) == ["[rank 0] hello", "[rank 1] hello"]
    assert lines(workplace.run(*command, env=settings(launch_tag_output="off")).out) == ["hello"] * 2


def test_mpi_abort_gives_its_code(workplace):
    script = "from mpi4py import MPI; w = MPI.COMM_WORLD; w.Abort(5) if w.rank else w.Barrier()"
    assert workplace.run(HVDSHIM, "run", "-np", 2, sys.executable, "-c", script, ok=False).status == 5


@EVERYWHERE
def test_much_output_arrives_whole(place):
    outcome = run(place, "--tag-output", "sh", "-c", r"seq 30000; seq 30000 >&2; printf '\35\36\37\0\n'")
    expected = sorted(f"[rank {rank}] {number}" for rank in range(3) for number in range(1, 30001))
    assert lines(outcome.err) == expected
    odd = [f"[rank {rank}] \35\36\37\0" for rank in range(3)]
    assert sorted(outcome.out.split("\n")[:-1]) == sorted(expected + odd)


def test_a_reader_that_leaves_ends_the_job(place):
    outcome = place.run(*place.rig, "sh", "-c", '"$@" | head -n 1', "sh", *place.launch, "yes", timeout=30)
    assert (outcome.out, lines(outcome.err)) == ("y\n", [])


def test_output_that_cannot_be_written_is_a_failure(place):
    outcome = place.run(*place.rig, "sh", "-c", '"$@" >/dev/full', "sh", *place.launch, "echo", ok=False)
    assert "No space left" in outcome.err


COUNTER = """
import os, signal, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(time.time()))
open(f"results/ready-{os.environ['HVDSHIM_RANK']}", "w").close()
while not got or time.time() < got[0] + 2:
    time.sleep(0.01)
print("saving", flush=True)
open(f"results/got-{os.environ['HVDSHIM_RANK']}", "w").write(str(len(got)))
"""


def test_a_signal_to_the_whole_group_comes_once(workplace):
    workplace.rig, workplace.launch = [], [HVDSHIM, "distribute", "-np", 3]
    assert drive(workplace, "TERM-group", sys.executable, "-c", COUNTER)["status"] == 0
    assert [path.read_text() for path in workplace.folder.glob("results/got-*")] == ["1"] * 3


def test_nothing_outlives_a_killed_group(workplace):
    workplace.rig, workplace.launch = [], [HVDSHIM, "distribute", "-np", 3]
    seen = drive(
        workplace, "KILL-group", "sh", "-c", "setsid sleep 99 & touch results/ready-$HVDSHIM_RANK; wait"
    )
    assert (seen["status"], seen["left"]) == (-9, [])


def test_an_uncaught_interrupt_ends_the_launcher_too(workplace):
    workplace.rig, workplace.launch = [], [HVDSHIM, "distribute", "-np", 3]
    assert drive(workplace, "INT", "sh", "-c", "touch results/ready-$HVDSHIM_RANK; sleep 99")["status"] == -2


@pytest.mark.parametrize("nodes", thorough([1, 2], 1))
def test_rank_0_can_save_after_scancel(workplace, nodes):
    workplace.write("job.sh", '#!/bin/sh\nexec "$@"\n')
    script = f"""job=$(sbatch --parsable -N{nodes} -n3 job.sh "$@")
        until [ $(ls results | wc -l) = 3 ]; do sleep 0.1; done
        scancel $job; while [ -n "$(squeue -h)" ]; do sleep 0.2; done"""
    command = ["sh", "-c", script, "sh", HVDSHIM, "distribute", sys.executable, "-c", COUNTER]
    workplace.run(*workplace.cluster("slurm"), *command, timeout=60)
    assert (workplace.folder / "results/got-0").read_text() == "1"


def test_rank_0_may_finish_writing_when_another_fails(workplace):
    script = """[ $HVDSHIM_RANK = 0 ] || { until [ -e results/part ]; do sleep 0.1; done; exit 4; }
        for i in $(seq 25); do printf %100000s >>results/part; sleep 0.1; done
        touch results/whole; sleep 99"""
    launch = [*workplace.cluster(), HVDSHIM, "distribute", "-H", "host1,host2"]
    assert workplace.run(*launch, "sh", "-c", script, ok=False, timeout=25).status == 4
    assert (workplace.folder / "results/whole").exists()


def test_a_rank_that_is_ended_from_elsewhere_is_named(place):
    outcome = run(place, "sh", "-c", "[ $HVDSHIM_RANK = 0 ] || kill -TERM $PPID $$", ok=False)
    assert (outcome.status, "was ended by a signal: Terminated" in outcome.err) == (143, True)


def test_a_signal_reaches_a_rank_with_a_group_of_its_own(workplace):
    workplace.rig, workplace.launch = [], [HVDSHIM, "distribute", "-np", 3]
    script = "touch results/ready-$HVDSHIM_RANK; exec sleep 99"
    assert drive(workplace, "INT-group", "timeout", 99, "sh", "-c", script)["status"] == -2


def test_ending_the_ranks_that_outlast_rank_0_is_no_success(workplace):
    workplace.rig, workplace.launch = [], [HVDSHIM, "distribute", "-np", 3]
    script = """[ $HVDSHIM_RANK = 0 ] && { echo $$ >results/ready-0; exit; }
        until [ -s results/ready-0 ] && [ ! -e /proc/$(cat results/ready-0) ]; do sleep 0.1; done
        sleep 1; touch results/ready-$HVDSHIM_RANK; exec sleep 99"""
    assert drive(workplace, "TERM", "sh", "-c", script)["status"] == 143
