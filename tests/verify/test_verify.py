"""`hvdshim verify` on correct programs and on ones with a planted fault, and the last line of a run."""

import os
import re
import select
import signal
import subprocess

import pytest
from conftest import BUILD, ROOT, thorough
from ranks import CURRENT, HVDSHIM, OLDEST, SSH, TENSORFLOW, TIMEOUT, distribute, installed, settings

PROGRAMS = ROOT / "tests/verify/programs"
SAME = "ranks give the weights, gradients and output of one process.\n"
PIPED = ["sh", "-c", 'echo 0.002 | "$@"', "sh"]
TWO_STEPS = """
import os, sys, torch
net = torch.nn.Linear(4, 1)
for x in torch.randn(2, 6, 4):
    net(x).mean().backward()
"""


def verify(workplace, *command, flags=("-np", 2), rig=(), **options):
    workplace.write("old.pt", "old")
    workplace.write("notes.txt", "notes")
    workplace.env["OMP_WAIT_POLICY"] = "passive"  # another test may have the other core
    outcome = workplace.run(*rig, *PIPED, HVDSHIM, "verify", *flags, *command, timeout=TIMEOUT, **options)
    files = {path.name: path.is_file() and path.read_text() for path in workplace.folder.iterdir()}
    assert files == {"old.pt": "old", "notes.txt": "notes", "results": False}
    assert not workplace.leftovers()
    return outcome


def with_torch(workplace, *arguments, python=OLDEST, **options):
    return verify(workplace, installed(python), "-Wignore", PROGRAMS / "with_torch.py", *arguments, **options)


def with_keras(workplace, backend, *arguments, **options):
    python = installed(TENSORFLOW if backend == "tensorflow" else CURRENT)
    env = {"KERAS_BACKEND": backend}
    return verify(workplace, python, PROGRAMS / "with_keras.py", *arguments, env=env, **options)


def norms_in(out):
    return map(float, re.search(r"Its norm is (\S+) alone, and (\S+) on the ranks", out).groups())


def test_a_correct_script_passes_and_changes_no_file(workplace):
    env = settings(timeline_file="timeline.json", launch_output_dir="logs", files_shared="notes.txt")
    outcome = with_torch(workplace, flags=["-np", 3, "--steps", 7], env=env)
    assert re.fullmatch(
        rf"Same: 3 {SAME}"
        r"  compared  7 steps, 6 tensors and 8 lines; gradients are within \S+ in float32\n"
        r"  divided   100% of the work\n"
        r"  speed-up  [\d.]+: [\d.]+ ms a step, against [\d.]+ ms alone \(mean of the last 3, .*\n"
        r"( {12}.*\n)?"
        r"  memory    \d{3,}, \d{3,}, \d{3,} MiB at the peak of each rank, against \d{3,} MiB alone\n",
        outcome.out,
    )
    assert outcome.err == ""


@pytest.mark.parametrize(
    ("kind", "precision"),
    thorough([("varying", "float32"), ("autocast", "bfloat16")], ("autocast", "bfloat16")),
)
def test_what_is_no_fault(workplace, kind, precision):
    out = with_torch(workplace, kind, python=CURRENT if kind == "autocast" else OLDEST).out
    assert SAME in out
    assert f" in {precision}\n" in out


@pytest.mark.thorough
@pytest.mark.parametrize("optimizer", ["Adam", "RMSprop", "SGD"])
def test_rounding_that_grows_is_no_fault(workplace, optimizer):
    flags = ["-np", 3, "--steps", 20]
    assert SAME in verify(workplace, installed(OLDEST), PROGRAMS / "chaotic.py", optimizer, flags=flags).out


FAULTS = {
    "loss": r"in step 1, the gradient of 0\.weight differs by 50%",
    "rate": r"before step 2, 0\.weight differs by 100% of its updates",
    "counter": r"after step 1, .*\n  alone +rate 0.002 seen 25 .*\n  on the ranks +rate 0.002 seen 26 ",
    "printed": r"after step 1, the program prints another line",
    "late": r"in step 7, the gradient of 0\.weight differs by (4\d|5\d)",
    "logged": r"after step 6, .*\n  alone .* epoch 0: loss",
}


@pytest.mark.parametrize("fault", thorough(FAULTS, "printed", "late", "rate", "logged"))
def test_a_fault_is_named(workplace, fault):
    outcome = with_torch(workplace, fault, ok=False)
    assert outcome.status == 1
    assert re.match(f"Different: {FAULTS[fault]}", outcome.out)


KERAS = [("tensorflow", "fit"), ("torch", "fit"), ("tensorflow", "tape")]


@pytest.mark.parametrize(("backend", "loop"), thorough(KERAS, KERAS[2]))
def test_keras_passes(workplace, backend, loop):
    out = with_keras(workplace, backend, loop, flags=["-np", 2, "--steps", 5]).out
    assert SAME in out
    assert re.search(r"5 steps, 6 tensors and [1-9]\d* lines; .* in float32\n  divided   [1-9]\d+%", out)


@pytest.mark.parametrize(("backend", "loop"), thorough(KERAS, *KERAS[:2]))
def test_keras_fails(workplace, backend, loop):
    out = with_keras(workplace, backend, loop, "fault", flags=["-np", 2, "--steps", 1], ok=False).out
    assert re.match(r"Different: in step 1, the gradient of sequential/dense\S* differs by 50%", out)
    alone, ranks = norms_in(out)
    assert ranks == pytest.approx(2 * alone, rel=1e-3)


def test_libtorch(workplace):
    program = installed(BUILD / "tests/verify/with_libtorch")
    out = verify(workplace, program, flags=["-np", 3]).out
    assert f"{SAME}  compared  10 steps, 6 tensors and 10 lines;" in out
    out = verify(workplace, program, "fault", flags=["-np", 3], ok=False).out
    assert out.startswith("Different: in step 1, the gradient of parameter 0 [32, 12] differs by 66.7%")
    alone, ranks = norms_in(out)
    assert ranks == pytest.approx(3 * alone, rel=1e-3)


def test_a_program_that_ends_early_is_compared_to_its_end(workplace):
    out = verify(
        workplace, installed(BUILD / "tests/verify/with_libtorch"), flags=["-np", 2, "--steps", 99]
    ).out
    assert "compared  20 steps, 6 tensors and 20 lines;" in out


def printing(workplace, line, **options):
    """A wrapper prints the line, in which $N is 1 alone and 2 on the ranks."""
    command = ["sh", "-c", f'N=$HVDSHIM_SIZE; printf "{line}\\n"; "$0"', BUILD / "tests/verify/with_libtorch"]
    return verify(workplace, *command, flags=["-np", 2, "--steps", 99], **options).out


def test_measures_of_the_run_are_not_compared(workplace):
    lines = [
        "2025-01-0$N 12:00:0$N,12$N Time 0.$N ( 0.$N) ETA 0:0$N:00 loss 0.500$N",
        "$N.5it/s, $N ms/step, tokens/s: $N, time per epoch $N, ${N}MiB at 0x7f$N, accuracy 1e-0$((N + 6))",
        "\\r$N/9 [=>..] loss $N\\r${N}0%%|#  |",
    ]
    assert f"{SAME}  compared  20 steps, 6 tensors and 22 lines;" in printing(workplace, "\\n".join(lines))


@pytest.mark.parametrize(
    "line",
    [
        "time 3s, loss 0.5${N}0",
        "seen 6000$N",
        "9/9 [===] 2ms/step - loss: $N.0",
        "$([ $N = 1 ] || echo more)",
    ],
)
def test_a_wrong_line_fails(workplace, line):
    out = printing(workplace, line, ok=False)
    assert out.startswith("Different: before step 1, the program prints another line\n")


def test_a_wrapper_goes_no_further(workplace):
    after = workplace.temporary / "after"
    os.mkfifo(after)  # a rank's view lets pipes through, so a wrapper that went on would block here
    program = installed(BUILD / "tests/verify/with_libtorch")
    assert SAME in verify(workplace, "sh", "-c", '"$0"; echo >"$1"', program, after).out


def test_two_hosts(workplace):
    rig, flags = workplace.cluster("sshd"), [*SSH, "-H", "host1,host2"]
    out = verify(workplace, installed(BUILD / "tests/verify/with_libtorch"), rig=rig, flags=flags).out
    assert f"{SAME}  compared  10 steps, 6 tensors and 10 lines;" in out


@pytest.mark.parametrize(
    ("command", "verdict", "message"),
    [
        (["true"], "the program has ended without a backward pass", ""),
        (["sh", "-c", "echo no data >&2; exit 7"], "the program fails alone, with status 7", "    no data\n"),
        (["no-such-program"], "the program fails alone, with status 127", "cannot run no-such-program"),
        (
            ["sh", "-c", '"$0" && [ $HVDSHIM_SIZE = 1 ]', BUILD / "tests/verify/with_libtorch"],
            "the program fails on 2 ranks, with status 1",
            "failed with status 1",
        ),
    ],
)
def test_no_verdict(workplace, command, verdict, message):
    outcome = verify(workplace, *command, flags=["-np", 2, "--steps", 99], ok=False)
    assert (outcome.status, outcome.out.startswith(f"No verdict: {verdict}")) == (3, True)
    assert message in outcome.err


@pytest.mark.thorough
def test_a_program_that_differs_from_itself(workplace):
    outcome = with_torch(workplace, "clock", ok=False)
    assert outcome.status == 3
    assert outcome.out.startswith("No verdict: two runs alone differ from each other in step 1.")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["verify", "-np", 1], "verify needs at least 2 ranks"),
        (["verify", "-np", 2, "--steps", 0], '--steps takes a number from 1 to 100000, not "0"'),
        (["distribute", "-np", 2, "--steps", 3], "--steps is a flag of `hvdshim verify`"),
    ],
)
def test_wrong_flags(sandbox, words, message):
    outcome = sandbox.run(HVDSHIM, *words, "true", ok=False)
    assert (outcome.status, message in outcome.err) == (2, True)


def test_an_interrupted_check_leaves_nothing(workplace):
    os.mkfifo(ready := workplace.temporary / "ready")
    reader = os.open(ready, os.O_RDONLY | os.O_NONBLOCK)
    command = [HVDSHIM, "verify", "-np", "2", "sh", "-c", 'echo x >file; echo >"$0"; exec sleep 100', ready]
    with subprocess.Popen(
        command, env=workplace.env, cwd=workplace.folder, stdin=subprocess.DEVNULL
    ) as check:
        select.select([reader], [], [], 60)
        check.terminate()
        assert check.wait(60) == 128 + signal.SIGTERM
    os.close(reader)
    assert not workplace.leftovers()
    assert not (workplace.folder / "file").exists()


def test_a_run_that_went_well_ends_with_one_line(workplace):
    del workplace.env["HVDSHIM_LOG_SUMMARY"], workplace.env["HVDSHIM_REPORT_FILE"]
    command = [*distribute(2), installed(OLDEST), "-W", "ignore", "-c"]
    assert re.fullmatch(
        r"hvdshim: 2 ranks, 100% of the work divided, \d+\.\d s of \d+\.\d s spent waiting\n",
        workplace.run(*command, TWO_STEPS).err,
    )
    assert "divided" not in workplace.run(*command, f"{TWO_STEPS}sys.exit(4)", ok=False).err
