"""One script under each launcher, against itself in one process; and who a process takes itself for."""

import shlex
import sys

import pytest
from commands import MPIRUN
from conftest import BUILD, LIBRARY, TESTHOSTS
from ranks import HVDSHIM, OLDEST, SCRIPTS, SSH, assert_same_model, installed, settings, shared_runs

PRELOAD = {"LD_PRELOAD": str(LIBRARY), **settings(job_mode="distribute")}
TORCHRUN = [OLDEST, "-W", "ignore", "-m", "torch.distributed.run", "--nproc-per-node"]
WHO = 'echo "$HVDSHIM_RANK of $HVDSHIM_SIZE, ${RANK-}${HOROVOD_RANK-}${SLURM_PROCID-}" >results/$HVDSHIM_RANK'


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return shared_runs(tmp_path_factory)(0, OLDEST, "exact.py", "adam")


def assert_trains(place, alone, launcher, ranks, hosts, **options):
    outcome = place.train(launcher, "exact.py", "adam", python=OLDEST, **options)
    assert (len(outcome.results), outcome.report["ranks"], outcome.report["hosts"]) == (ranks, ranks, hosts)
    assert_same_model(alone, outcome, "adam")


def test_over_ssh_with_unequal_slots(workplace, alone):
    workplace.write("hosts", "host1 slots=2\nhost2:1\n")
    launcher = [*workplace.cluster("sshd"), HVDSHIM, "distribute", *SSH, "--hostfile", "hosts"]
    assert_trains(workplace, alone, launcher, 3, 2)


def test_under_srun(workplace, alone):
    launcher = [*workplace.cluster("slurm"), "srun", "--mpi=pmix", "-N2", "-n3", HVDSHIM, "distribute"]
    assert_trains(workplace, alone, launcher, 3, 2)


def test_in_a_batch_job(workplace, alone):
    workplace.write("job.sh", '#!/bin/sh\n"$@"\necho $? >status\n')
    submit = 'mkfifo status; sbatch -N2 -n3 job.sh "$@" && read -r s <status; cat slurm-*.out >&2; exit $s'
    launcher = [*workplace.cluster("slurm"), "sh", "-c", submit, "sh", HVDSHIM, "distribute"]
    assert_trains(workplace, alone, launcher, 3, 2)


def test_under_torchrun(workplace, alone):
    assert_trains(workplace, alone, [TESTHOSTS, 1, *TORCHRUN, 2, "--no-python"], 2, 1, env=PRELOAD)


def test_under_deepspeed(workplace, alone):
    deepspeed = installed(BUILD / "tools/clusters/bin/deepspeed")
    workplace.write("hosts", "localhost slots=2\n")
    flags = [
        "--hostfile",
        "hosts",
        "--no_ssh_check",
        "--master_addr",
        "127.0.0.1",
        "--no_local_rank",
        "--no_python",
    ]
    env = {**PRELOAD, "DS_ACCELERATOR": "cpu"}
    assert_trains(workplace, alone, [TESTHOSTS, 1, deepspeed, *flags], 2, 1, env=env)


DOCUMENTED = {
    "jsrun": "JSM_NAMESPACE_RANK=$r JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_RANK=$r "
    "JSM_NAMESPACE_LOCAL_SIZE=2 LSB_JOBID=$$",
    "horovodrun": "HOROVOD_RANK=$r HOROVOD_SIZE=2 HOROVOD_LOCAL_RANK=$r HOROVOD_LOCAL_SIZE=2 "
    "HOROVOD_GLOO_RENDEZVOUS_PORT=$$",
    "torchrun": "RANK=$r WORLD_SIZE=2 LOCAL_RANK=$r LOCAL_WORLD_SIZE=2",
    "deepspeed": "RANK=$r WORLD_SIZE=2 LOCAL_RANK=$r LOCAL_SIZE=2",
    "mpich": "PMI_RANK=$r PMI_SIZE=2 MPI_LOCALRANKID=$r MPI_LOCALNRANKS=2",
    "srun_pmi2": "PMI_RANK=$r PMI_SIZE=2 SLURM_PROCID=$r SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=$r "
    "SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=2 SLURM_JOB_ID=$$",
}
# Determined's wrappers read the rank themselves, and run the rest as their child.
WRAPPER = """import os, subprocess, sys
assert any(name in os.environ for name in ("RANK", "HOROVOD_RANK"))
sys.exit(subprocess.call(sys.argv[1:]))
"""


def two_of(variables):
    script = (
        f'for r in 0 1; do {variables} "$@" & all="$all $!"; done; for p in $all; do wait $p || exit; done'
    )
    return ["sh", "-c", script, "sh"]


def seen(place):
    return [path.read_text().strip() for path in sorted((place.folder / "results").iterdir())]


def determined(place):
    for name in ("exec/pid_client", "launch/wrap_rank"):
        path = place.folder / f"determined/{name}.py"
        path.parent.mkdir(parents=True)
        path.write_text(WRAPPER)
    return [
        sys.executable,
        "-m",
        "determined.exec.pid_client",
        sys.executable,
        "-m",
        "determined.launch.wrap_rank",
    ]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_documented_variables(workplace, name):
    workplace.run(*two_of(DOCUMENTED[name]), "sh", "-c", WHO, env=PRELOAD)
    assert seen(workplace) == ["0 of 2,", "1 of 2,"]


@pytest.mark.parametrize("name", ["horovodrun", "torchrun", "deepspeed"])
def test_behind_the_wrappers_of_determined(workplace, name):
    launcher = [*two_of(DOCUMENTED[name]), *determined(workplace)]
    for last, env in [([HVDSHIM, "distribute"], {}), ([], PRELOAD)]:
        workplace.run("rm", "-f", "results/0", "results/1")
        workplace.run(*launcher, *last, "sh", "-c", WHO, env=env)
        assert seen(workplace) == ["0 of 2,", "1 of 2,"]


@pytest.mark.thorough
def test_training_in_the_environment_of_determined(workplace, alone):
    launcher = [*two_of(DOCUMENTED["horovodrun"]), *determined(workplace), HVDSHIM, "distribute"]
    assert_trains(workplace, alone, launcher, 2, 1)


def test_one_slot_of_determined_runs_one_plain_process(workplace):
    script = 'echo "ranks: ${HVDSHIM_SIZE-none}" >>results/log'
    workplace.run(HVDSHIM, "distribute", "sh", "-c", script, env={"DET_ALLOCATION_ID": "1"})
    assert seen(workplace) == ["ranks: none"]


@pytest.mark.thorough
def test_in_the_environment_of_jsrun(workplace, alone):
    assert_trains(workplace, alone, two_of(DOCUMENTED["jsrun"]), 2, 1, env=PRELOAD)


def test_the_inner_launcher_counts(workplace):
    """Whichever way round they are, and through a wrapper."""
    inner = ["sh", "-c", '"$@"; true', "sh", HVDSHIM, "distribute", "sh", "-c", WHO]
    workplace.run(MPIRUN, "-np", 1, *two_of(DOCUMENTED["torchrun"]), *inner)
    assert seen(workplace) == ["0 of 2,", "1 of 2,"]
    outer = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    workplace.run(MPIRUN, "-np", 3, *inner, env=outer)
    assert seen(workplace) == ["0 of 3,", "1 of 3,", "2 of 3,"]


def test_torchrun_inside_srun(workplace):
    """Each host has a job of its own."""
    who = 'echo "$HVDSHIM_RANK of $HVDSHIM_SIZE" >results/$(hostname)-$HVDSHIM_RANK'
    command = ["srun", "-N2", *TORCHRUN, 3, "--no-python", "sh", "-c", who]
    variables = [f"{name}={value}" for name, value in PRELOAD.items()]
    workplace.run(*workplace.cluster("slurm"), "env", *variables, *command)
    assert seen(workplace) == ["0 of 3", "1 of 3", "2 of 3"] * 2


def test_a_batch_shell_is_no_rank(workplace):
    env = {**PRELOAD, "SLURM_JOB_ID": "1", "SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}
    assert workplace.run("sh", "-c", "echo ${HVDSHIM_RANK-none} $SLURM_NTASKS", env=env).out == "none 4\n"


def test_what_cannot_be_distributed_is_refused(workplace):
    apart = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}
    outcome = workplace.run(OLDEST, SCRIPTS / "exact.py", env={**PRELOAD, **apart}, ok=False)
    assert "Between hosts, ranks meet through MPI" in outcome.err
    wrapper = shlex.join(map(str, [*TORCHRUN, 2, "train.py"]))
    outcome = workplace.run(HVDSHIM, "distribute", "-np", 2, "sh", "-c", wrapper, ok=False)
    assert "torch.distributed.run would start ranks inside a rank" in outcome.err


def test_np_under_another_launcher(workplace):
    command = [MPIRUN, "-np", 2, HVDSHIM, "distribute", "-np"]
    outcome = workplace.run(*command, 2, "echo", "once")
    assert (outcome.out, outcome.err) == ("once\n", "")
    assert workplace.run(*command, 3, "true").err.count("each starts a job of its own") == 1


def test_srun_without_pmix_is_told(workplace):
    outcome = workplace.run(
        *workplace.cluster("slurm"), "srun", "-N2", HVDSHIM, "distribute", "true", ok=False
    )
    assert "`srun --mpi=pmix`" in outcome.err


def test_in_an_interactive_allocation(workplace):
    line = shlex.join([str(HVDSHIM), "distribute", "sh", "-c", "hostname >results/$HVDSHIM_RANK"])
    shell = ["srun", "-N2", "-n3", "--pty", "sh", "-c", f"[ -t 0 ] || exit 0; {line}; true"]
    in_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    workplace.run(*workplace.cluster("slurm"), *in_terminal, *shell, timeout=60)
    assert seen(workplace) == ["host1", "host1", "host2"]


def test_own_hosts_in_an_allocation(workplace):
    command = ["salloc", "-Q", "-N2", "-n4", HVDSHIM, "run", "-H", "host2:2,host1:2", "hostname"]
    out = workplace.run(*workplace.cluster("slurm"), *command).out
    assert [line[-5:] for line in sorted(out.splitlines())] == ["host2", "host2", "host1", "host1"]
