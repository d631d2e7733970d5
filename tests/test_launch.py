"""Starting and ending ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import LIBRARY
from harness import MPIRUN
from ranks import HVDSHIM, distribute, mpirun, settings


def each_rank(workplace, launcher, words, **options):
    workplace.run(*launcher, "sh", "-c", f'echo {words} >"results/$HVDSHIM_RANK"', **options)
    return [path.read_text().split() for path in sorted((workplace.folder / "results").iterdir())]


def test_output(workplace):
    outcome = workplace.run(
        *distribute(2), "sh", "-c", r'echo "$0"; printf "\r50%%\r99%%\nbad $HVDSHIM_SIZE\n" >&2', "a 'b' $c"
    )
    assert outcome.out == "a 'b' $c\n"
    assert [line for line in outcome.err.splitlines() if "rank" in line] == ["[rank 1] bad 2"]


@pytest.mark.parametrize("launcher", [distribute(2), mpirun(MPIRUN, "-np", 2)], ids=["own", "mpirun"])
def test_devices_and_variables(workplace, launcher):
    cores = sorted(os.sched_getaffinity(0))
    words = "$(taskset -cp $$ | cut -d: -f2) $OMP_NUM_THREADS $CUDA_VISIBLE_DEVICES "
    words += "${WANDB_MODE-on} ${OMPI_COMM_WORLD_SIZE-none} $PYTHONHASHSEED"
    first, second = each_rank(
        workplace, launcher, words, env={"CUDA_VISIBLE_DEVICES": "3,GPU-ab", "OMP_NUM_THREADS": "999"}
    )
    assert first[0] != second[0] or len(cores) == 1
    assert 1 <= int(first[1]) == int(second[1]) <= max(len(cores) // 2, 1)
    assert (first[2:5], second[2:5]) == (["3", "on", "none"], ["GPU-ab", "disabled", "none"])
    assert first[5] == second[5]


@pytest.mark.parametrize(
    ("pattern", "command", "copies"),
    [
        ("train.py", [sys.executable, "-W", "ignore", "-u", "./train.py"], 3),
        ("train*", [sys.executable, "-m", "train"], 3),
        ("job.sh", ["bash", "job.sh"], 3),
        ("train.py", ["bash", "job.sh"], 3),
        ("python*", ["bash", "job.sh"], 3),
        ("other.py", [sys.executable, "train.py", "other.py"], 1),
        ("", [sys.executable, "train.py"], 1),
    ],
)
def test_only_the_named_program_is_multiplied(workplace, pattern, command, copies):
    workplace.write("hvdshim.ini", f"[job]\nmode = distribute\n[launch]\nnp = 3\nprogram = {pattern}\n")
    workplace.write("train.py", "import os\nopen(f'results/{os.getpid()}', 'w').close()\n")
    workplace.write("job.sh", f"'{sys.executable}' train.py\ntrue\n")
    outcome = workplace.run(*command, env={"LD_PRELOAD": str(LIBRARY)})
    assert (len(list((workplace.folder / "results").iterdir())), outcome.err) == (copies, "")


def test_settings_from_a_pipe(workplace):
    piped = ["bash", "-c", '"$0" distribute --config <(printf "[launch]\nnp = 3") "$@"', HVDSHIM]
    assert each_rank(workplace, piped, "$HVDSHIM_SIZE") == [["3"]] * 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["true"], 2, "how many ranks?"),
        (["-np", "0", "true"], 2, 'takes a number of ranks, not "0"'),
        (["-np", "5000", "true"], 2, "the maximum is 1024"),
        (["-np", "2"], 2, "no command to run"),
        (["-np", "2", "-H", "a,b", "true"], 2, "use mpirun"),
        (["-np", "2", "--config", "none.ini", "true"], 2, "none.ini: cannot open it"),
        (["-np", "2", "no-such-program"], 127, "cannot run no-such-program"),
        (["-np", "2", "sh", "-c", "exit $((HVDSHIM_RANK * 7))"], 7, ""),
        (["-np", "2", "sh", "-c", '[ "$HVDSHIM_RANK" = 0 ] && exit 3; exec sleep 100'], 3, ""),
    ],
)
def test_failures(workplace, arguments, status, message):
    outcome = workplace.run(HVDSHIM, "distribute", *arguments, ok=False, timeout=30)
    assert outcome.status == status
    assert message in outcome.err
    assert not workplace.leftovers()


def test_an_mpi_program_is_refused(workplace, mpi4):
    outcome = workplace.run(*distribute(2), mpi4.program("legal"), "basic", ok=False)
    assert "the program starts MPI, so it is distributed already" in outcome.err


def test_run_accelerates_an_mpi_program(workplace, mpi4):
    report = workplace.run(HVDSHIM, "run", mpi4.program("legal"), "basic", env=settings(launch_np=3)).report
    assert (report["mode"], report["ranks"], report["routed"]) == ("accelerate", 3, 2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_launcher(workplace, number):
    script = 'echo x >file; echo $$ >"results/$HVDSHIM_RANK"; exec sleep 100'
    command = [*map(str, distribute(2)), "sh", "-c", script]
    with subprocess.Popen(
        command, cwd=workplace.folder, env=workplace.env, stderr=subprocess.PIPE
    ) as launcher:
        try:
            pids, deadline = [], time.monotonic() + 30
            while len(pids) < 2 and time.monotonic() < deadline:
                pids = [
                    pid
                    for path in (workplace.folder / "results").iterdir()
                    for pid in path.read_text().split()
                ]
            assert len(workplace.leftovers()) == 2
        finally:
            launcher.send_signal(number)
        launcher.communicate(timeout=30)
    assert launcher.returncode in (-signal.SIGKILL, 128 + signal.SIGTERM)
    assert not workplace.leftovers()
    assert not any(
        path.exists() and path.read_text() for path in (Path(f"/proc/{pid}/cmdline") for pid in pids)
    )
