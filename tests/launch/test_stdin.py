"""Standard input reaches every rank alike: from a pipe, a file and a terminal, here and through sshd."""

import hashlib
import json
import re
import sys

import pytest
from conftest import BUILD, MPI5, MPIRUN, ROOT
from ranks import CURRENT, HVDSHIM, OLDEST, SSH, distribute, installed, mpirun, settings

KEEP = '>"results/$HVDSHIM_RANK"'
DEBUGGED = """
import getpass, os, torch
net = torch.nn.Linear(4, 1)
for step, x in enumerate(torch.utils.data.DataLoader(torch.arange(96.0).view(24, 4), batch_size=8)):
    loss = net(x).mean()
    if step == 1:
        breakpoint()
    loss.backward()
"""


def results(workplace):
    return [path.read_text() for path in sorted((workplace.folder / "results").iterdir())]


def in_shell(where, line, script):
    """`line` has "$@" for the job, whose ranks run `script`."""
    return where.run(*where.rig, "bash", "-c", line, "bash", *where.launch, "bash", "-c", script)


def on_terminal(where, dialogue, *command, rig=(), **options):
    driver = [*rig, sys.executable, ROOT / "tests/support/drive_terminal.py", json.dumps(dialogue)]
    seen = json.loads(where.run(*driver, *command, **options).out)
    assert (seen["status"], seen["restored"]) == (0, True), seen["out"]
    return seen


def test_a_long_pipe(place):
    in_shell(place, 'seq 300000 | "$@"', f"md5sum {KEEP}")
    expected = hashlib.md5("".join(f"{number + 1}\n" for number in range(300000)).encode()).hexdigest()
    assert results(place) == [f"{expected}  -\n"] * 3


def test_a_pipe_keeps_what_no_rank_has_read(place):
    outcome = in_shell(place, 'seq 3 | { "$@"; cat; }', f"read -r line; echo $line {KEEP}")
    assert (results(place), outcome.out) == (["1\n"] * 3, "2\n3\n")


def test_an_endless_pipe_that_only_one_rank_reads(place):
    script = f"if [ $HVDSHIM_RANK = 1 ]; then head -c 1000000 | wc -c {KEEP}; fi; "
    in_shell(place, 'yes | "$@"', f"{script}until [ -s results/1 ]; do sleep 0.1; done")
    assert results(place) == ["1000000\n"]


def test_a_file_from_where_it_stands(place):
    place.write("lines", "1\n2\n3\n")
    in_shell(place, '{ read -r first; "$@"; } <lines', f"cat {KEEP}")
    assert results(place) == ["2\n3\n"] * 3


def test_a_terminal_keeps_what_no_rank_has_asked_for(place):
    script = f'[ -t 0 ] && printf "name? " && read -r name && cat {KEEP} && echo $name >{KEEP}; sleep 1'
    dialogue = [["name? ", 0, "yoo\x7fu\nmore\n\x04ls\n"]]
    seen = on_terminal(place, dialogue, *place.launch, "bash", "-c", script, rig=place.rig)
    assert (results(place), seen["unread"]) == (["more\nyou\n"] * 3, "ls\n")


def test_a_terminal_in_an_elastic_job(workplace):
    job = [*distribute(2), "--on-failure", "restart", "bash", "-c"]
    script = f'printf "key? "; read -rsn1 key; echo $key {KEEP}'
    seen = on_terminal(workplace, [["key? ", 1, "z"]], *job, script)
    assert (results(workplace), seen["out"]) == (["z\n"] * 2, "key? ")


def test_the_debugger_on_a_pipe(workplace):
    commands = r"p len(x)\np x.sum()\np x[:, 0]\nn\ns\ns\ns\nc\nyou\nthe\nrest"
    script = f"{DEBUGGED}print(input('name? '), __import__('sys').stdin.read().split())"
    line = ["sh", "-c", f"printf '{commands}' | \"$@\"", "sh"]
    out = workplace.run(*line, *distribute(3), installed(CURRENT), "-c", script).out
    assert "(Pdb) 8\n(Pdb) tensor(1520.)\n(Pdb) tensor([32., 36., 40., 44., 48., 52., 56., 60.])\n" in out
    assert out.endswith("name? you ['the', 'rest']\n")
    assert "<hvdshim>" not in out


def test_the_debugger_on_a_terminal_with_a_slow_user(workplace):
    script = f"""{DEBUGGED}
word = getpass.getpass("word? ")
open("results/" + os.environ["HVDSHIM_RANK"], "w").write(word)
if os.environ["HVDSHIM_RANK"] == "0":
    input("go on? ")
"""
    up = "\x1b[A"  # readline's history
    dialogue = [
        ["(Pdb) ", 0, "p x.sum()\r"],
        # Before the next prompt the terminal would take the erasures itself, as it does for one process.
        ["tensor(1520.)", 2, f"{up}\x7f\x7f\x7f\x7f\x7fmax()\r"],
        ["tensor(63.)", 0, "c\r"],
        ["word? ", 1, "secret\r"],
        ["go on? ", 8, "\r"],
    ]
    env = settings(stall_warn_after="5s", stall_abort_after="6s")
    seen = on_terminal(workplace, dialogue, *distribute(2), installed(CURRENT), "-c", script, env=env)
    assert str(seen).count("word? ") == 1
    assert results(workplace) == ["secret"] * 2
    assert "tensor(63.)" in seen["out"]
    assert not re.search("secret|hvdshim", seen["out"])


def test_a_host_that_does_not_see_the_mailbox(workplace):
    rig, hidden = workplace.cluster("sshd"), workplace.folder / "hidden"
    hidden.mkdir()
    agent = f'#!/bin/sh\nshift\nexec unshare -m sh -c "mount -t tmpfs none {hidden} && $*"\n'
    workplace.write("agent", agent).chmod(0o755)
    job = [*rig, "sh", "-c", 'echo you | "$@"', "sh", HVDSHIM, "distribute", "--remote-shell", "./agent"]
    job += ["-H", "localhost,host1"]
    env = settings(files_journal_dir=hidden)
    workplace.run(*job, "true", env=env)
    message = "set journal_dir in [files] to a folder that all hosts share"
    assert message in workplace.run(*job, "cat", env=env, ok=False).err


def test_rank_0_needs_the_working_folder(workplace):
    rig, hidden = workplace.cluster("sshd"), workplace.folder / "hidden"
    (hidden / "inner").mkdir(parents=True)
    agent = f'#!/bin/sh\nshift\ncd /\nexec unshare -m sh -c "mount -t tmpfs none {hidden} && $*"\n'
    (path := workplace.write("agent", agent)).chmod(0o755)
    job = [*rig, "env", "-C", hidden / "inner", HVDSHIM, "distribute", "--remote-shell", path, "-H"]
    assert "which has rank 0, cannot enter" in workplace.run(*job, "host1,localhost", "true", ok=False).err
    assert "its ranks start in another folder" in workplace.run(*job, "localhost,host1", "true").err


def test_through_mpirun_on_this_host(workplace):
    workplace.run("sh", "-c", 'seq 2 | "$@"', "sh", *distribute(2), "--mpi", "sh", "-c", f"cat {KEEP}")
    assert (results(workplace), workplace.leftovers()) == (["1\n2\n"] * 2, [])


def test_under_another_launcher(workplace):
    launcher = ["sh", "-c", 'echo you | "$@"', "sh", *mpirun(MPIRUN, "-np", 2)]
    outcome = workplace.run(*launcher, sys.executable, "-c", "print(input())", ok=False)
    assert "this launcher does not give every rank the same" in outcome.err
    workplace.run(*launcher, "sh", "-c", 'echo me | "$0" -c "assert input() == \'me\'"', sys.executable)


@pytest.mark.parametrize("reader", ["os.read(0, 9)", "subprocess.check_output('cat')"])
def test_a_raw_read_under_another_launcher(workplace, reader):
    launcher = ["sh", "-c", 'echo 3 | "$@"', "sh", *mpirun(MPIRUN, "-np", 2)]
    script = f"import os, subprocess, torch; scale = int({reader} or 1); "
    script += "(torch.nn.Linear(1, 1)(torch.ones(2, 1)) * scale).sum().backward()"
    outcome = workplace.run(*launcher, installed(OLDEST), "-c", script, ok=False)
    assert "this launcher does not give every rank the same" in outcome.err


def test_open_mpi_5_loses_none_of_rank_0s(workplace):
    workplace.env["PATH"] = f"{installed(MPI5 / 'bin')}:{workplace.env['PATH']}"
    job = [*workplace.cluster("sshd"), "sh", "-c", 'seq 300000 | "$@"', "sh", HVDSHIM, "run", *SSH]
    workplace.run(*job, "-H", "host1,host2", "sh", "-c", 'wc -l >"results/$OMPI_COMM_WORLD_RANK"')
    assert results(workplace) == ["300000\n", "0\n"]


def test_a_compiled_program_under_another_launcher(workplace):
    launcher = ["sh", "-c", 'echo 0.1 | "$@"', "sh", *mpirun(MPIRUN, "-np", 2)]
    outcome = workplace.run(*launcher, installed(BUILD / "tests/verify/with_libtorch"), ok=False)
    assert "this launcher does not give every rank the same" in outcome.err
