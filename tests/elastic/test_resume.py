"""A job that is killed, or changes its hosts, ends with the weights of an undisturbed one."""

import itertools
import re

import pytest
from conftest import thorough
from elastic_jobs import program
from ranks import CURRENT, OLDEST, TENSORFLOW

CHANGES = "0.4:0:hosts=host1,host2,host3;2.3:0:hosts=host3"


def sizes_of(outcome):
    return [size for size, _ in itertools.groupby(outcome.sizes)]


@pytest.mark.parametrize("python", thorough([OLDEST, CURRENT], CURRENT), ids=["2.1", "current"])
def test_pytorch_after_kills(cluster, assert_undisturbed, python):
    command = program("checkpointed.py", python=python)
    flags = ["-np", 2, "--on-failure", "restart", "--resume-args", "--resume"]
    outcome = cluster.launch(*flags, *command, mishaps="1.0:1:kill;3.4:0:kill")
    assert_undisturbed(outcome, command)
    assert re.findall(r"rank (\d) was ended by a signal", outcome.err) == ["1", "0"]
    assert (outcome.steps.count("0.9"), outcome.steps.count("3.3"), sizes_of(outcome)) == (1, 2, [2])
    assert not cluster.leftovers()


@pytest.mark.parametrize("major", thorough([4, 5], 4))
def test_pytorch_on_changing_hosts(cluster, assert_undisturbed, major):
    cluster.use_open_mpi(major)
    command = program("checkpointed.py")
    outcome = cluster.launch(*command, hosts="host1,host2", mishaps=CHANGES, resume_args="--resume")
    steps = assert_undisturbed(outcome, command)
    assert sizes_of(outcome) == [2, 3, 1]
    # Each change is at the step after a checkpoint, before that has done anything.
    assert outcome.steps == sorted([*steps, "1.0", "3.0"])
    assert "there are hosts for 3 ranks now" in outcome.err
    assert re.search(r"host\d is no longer listed.*\n.*starting again with 1 rank on host3:1\n", outcome.err)


def test_sigterm_stops_a_job_at_its_next_checkpoint(cluster, assert_undisturbed):
    command = program("checkpointed.py")
    mishaps = "1.2:0:term=$(cat shared/launcher)"
    outcome = cluster.launch("-np", 2, *command, mishaps=mishaps, on_failure="restart", ok=False)
    assert (outcome.status, outcome.steps[-1]) == (143, "2.0"), outcome.err
    outcome = cluster.launch("-np", 2, *command, "--resume", on_failure="restart")
    assert_undisturbed(outcome, command)
    assert outcome.steps[0] == "2.0"


def test_a_preempted_host_is_left_at_a_checkpoint(cluster, assert_undisturbed):
    """The loader's worker gets the signal too."""
    command = program("checkpointed.py")
    mishaps = "1.2:1:term=$PPID $(pgrep -P $PPID python);1.9:0:pause"
    options = {"mishaps": mishaps, "min_np": 1, "resume_args": "--resume", "env": {"WORKERS": "1"}}
    outcome = cluster.launch("-H", "host1,host2", *command, **options)
    assert outcome.steps == sorted([*assert_undisturbed(outcome, command), "2.0"])
    assert sizes_of(outcome) == [2, 1]
    assert "host2 is banned, because it is being taken away" in outcome.err


KERAS = {"tf": TENSORFLOW, "torch": CURRENT}
INPUTS = [
    ("tf", "arrays"),
    ("tf", "dataset"),
    ("tf", "endless"),
    ("tf", "pydataset"),
    ("torch", "arrays"),
    ("torch", "pydataset"),
    ("torch", "endless"),
]


@pytest.mark.parametrize(("backend", "kind"), thorough(INPUTS, *INPUTS[1:]))
def test_keras_after_kills(cluster, assert_undisturbed, backend, kind):
    command = program("fitted.py", kind, python=KERAS[backend])
    options = {"on_failure": "restart", "snapshot_interval": "1ms"}
    outcome = cluster.launch("-np", 2, *command, mishaps="2.0:0:kill;3.4:0:kill", **options)
    assert outcome.steps == sorted([*assert_undisturbed(outcome, command), "2.0", "3.4"])
    resumed = re.findall(r"(?m)^hvdshim: .*fit resumes at step (\d) of epoch (\d)", outcome.err)
    assert resumed == [("1", "3"), ("5", "4")]
    assert not cluster.leftovers()


@pytest.mark.parametrize("backend", thorough(list(KERAS), "torch"))
def test_keras_on_changing_hosts(cluster, assert_undisturbed, backend):
    command = program("fitted.py", "arrays", python=KERAS[backend])
    outcome = cluster.launch(*command, hosts="host1,host2", mishaps=CHANGES)
    assert outcome.steps == assert_undisturbed(outcome, command)
    assert sizes_of(outcome) == [2, 3, 1]
    assert not cluster.leftovers()


@pytest.mark.thorough
@pytest.mark.parametrize("backend", KERAS)
def test_a_fit_that_has_ended_is_not_run_again(cluster, assert_undisturbed, backend):
    command = program("fitted.py", "arrays", "twice", "best", python=KERAS[backend])
    outcome = cluster.launch("-np", 2, *command, mishaps="again0.3:0:kill", on_failure="restart")
    assert_undisturbed(outcome, command)
    assert (outcome.steps.count("4.9"), outcome.steps.count("again0.3")) == (1, 2)
    assert "fit resumes after epoch 5" in outcome.err


@pytest.mark.thorough
def test_a_script_that_skips_the_models_that_it_has(cluster):
    options = {"mishaps": "1.2:0:kill", "on_failure": "restart", "snapshot_interval": "1ms"}
    outcome = cluster.launch("-np", 1, *program("folds.py", python=TENSORFLOW), **options)
    assert outcome.results[0]["values"]["kernels"] == pytest.approx([1, 0, 0, 0, 1, 0, 0, 0, 1], abs=0.01)
    assert outcome.steps.count("1.0") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("backend", KERAS)
def test_several_steps_in_an_execution(cluster, assert_undisturbed, backend):
    command = program("fitted.py", "arrays", "threes", python=KERAS[backend])
    outcome = cluster.launch(
        "-np", 2, *command, mishaps="3.5:0:kill", on_failure="restart", snapshot_interval="1ms"
    )
    assert_undisturbed(outcome, command)
    assert "fit resumes at step 4 of epoch 4" in outcome.err
