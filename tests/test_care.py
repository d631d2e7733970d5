"""Output, signals, exit statuses and leftovers: with forked ranks, and through mpirun and a real sshd."""

import json
import re
import sys

import pytest
from conftest import MPI5, ROOT
from ranks import HVDSHIM, SSH, installed, settings

DRIVER = ROOT / "tests/drive_launcher.py"
STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z "


@pytest.fixture(params=["here", "ompi4", "ompi5"])
def place(request, workplace):
    """`rig` comes before anything that should see the hosts, and `launch` starts three ranks."""
    workplace.rig, workplace.launch = [], [HVDSHIM, "distribute", "-np", 3]
    workplace.is_remote = request.param != "here"
    if workplace.is_remote:
        workplace.rig = workplace.cluster("sshd")
        workplace.launch = [HVDSHIM, "distribute", *SSH, "-H", "host1,host2:2"]
    if request.param == "ompi5":
        workplace.env["PATH"] = f"{installed(MPI5 / 'bin')}:{workplace.env['PATH']}"
    return workplace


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


def test_a_reader_that_leaves_ends_the_job(workplace):
    outcome = workplace.run("sh", "-c", '"$@" | head -n 1', "sh", HVDSHIM, "distribute", "-np", 2, "yes")
    assert (outcome.out, outcome.err) == ("y\n", "")


def test_accelerate_tags_every_rank(workplace):
    command = [HVDSHIM, "run", "-np", 2, "echo", "hello"]
    assert lines(workplace.run(*command).out) == ["[rank 0] hello", "[rank 1] hello"]
    assert lines(workplace.run(*command, env=settings(launch_tag_output="off")).out) == ["hello"] * 2


def test_mpi_abort_gives_its_code(workplace):
    script = "from mpi4py import MPI; w = MPI.COMM_WORLD; w.Abort(5) if w.rank else w.Barrier()"
    assert workplace.run(HVDSHIM, "run", "-np", 2, sys.executable, "-c", script, ok=False).status == 5
