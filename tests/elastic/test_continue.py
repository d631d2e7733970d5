"""on_failure = continue."""

import pytest
from conftest import thorough
from elastic_jobs import program
from ranks import CURRENT, TENSORFLOW, distance

PLACES = {"one_host": ["-np", 3], "ulfm": ["-H", "host1:2,host2:2"]}


def place_on(cluster, place):
    cluster.use_open_mpi(5 if place == "ulfm" else 4)
    return PLACES[place]


def assert_survived(outcome, ranks):
    first, *others = (result["values"] for result in outcome.results)
    assert "starting again" not in outcome.err, outcome.err
    assert [one["rank"] for one in (first, *others)] == sorted(set(range(ranks)) - set(first["victims"]))
    assert all(f"going on without rank {victim}" in outcome.err for victim in first["victims"])
    assert all((one["digest"], one["losses"]) == (first["digest"], first["losses"]) for one in others)
    assert [one["rows"][-1] for one in (first, *others)] == [24 // len(outcome.results)] * len(
        outcome.results
    )
    assert sum(first["losses"][-5:]) < sum(first["losses"][:5]) / 2


@pytest.mark.parametrize("seed", thorough(range(50), *range(1, 50)))
@pytest.mark.parametrize("place", PLACES)
def test_a_random_rank_dies_at_a_random_moment(cluster, place, seed):
    outcome = cluster.launch(*place_on(cluster, place), *program("mortal.py", seed, 1), on_failure="continue")
    assert_survived(outcome, 3 if place == "one_host" else 4)


@pytest.mark.parametrize("place", thorough(list(PLACES), "ulfm"))
def test_one_after_another_with_batches_read_ahead(cluster, place):
    command = program("mortal.py", 1, 2, "workers")
    outcome = cluster.launch(*place_on(cluster, place), *command, on_failure="continue")
    assert_survived(outcome, 3 if place == "one_host" else 4)


def test_after_a_loss_the_survivors_train_as_one_process(cluster, assert_undisturbed):
    """The step in flight lacks some samples, so the script does not apply that one."""
    command = program("checkpointed.py", "--idle-at", "1.4")
    outcome = cluster.launch("-np", 3, *command, mishaps="1.4:1:kill", on_failure="continue")
    assert "going on without rank 1: 2 of 3 ranks left" in outcome.err
    assert outcome.steps == assert_undisturbed(outcome, command)


RESTARTS = {
    "rank_0": (["-np", 2], "1.4:0:kill", "rank 0 was ended by a signal"),
    "min_np": (["-np", 3, "--min-np", 2], "1.2:1:kill;1.6:2:kill", "without rank 2: min_np or reset_limit"),
    "no_ulfm": (["-H", "host1,host2"], "1.4:1:kill", "restarts and does not continue: that needs Open MPI 5"),
}


@pytest.mark.parametrize("why", thorough(list(RESTARTS), "min_np"))
def test_where_it_cannot_continue_it_restarts(cluster, assert_undisturbed, why):
    flags, mishaps, message = RESTARTS[why]
    command = program("checkpointed.py")
    outcome = cluster.launch(*flags, *command, mishaps=mishaps, on_failure="continue", resume_args="--resume")
    assert (message in outcome.err, outcome.err.count("starting again")) == (True, 1), outcome.err
    assert_undisturbed(outcome, command)


def test_a_loss_counts_as_a_reset(cluster):
    options = {"mishaps": "1.2:1:kill;1.6:2:kill", "on_failure": "continue", "reset_limit": 1}
    outcome = cluster.launch("-np", 3, *program("checkpointed.py"), **options, ok=False)
    assert (outcome.status, outcome.err.count("going on without")) == (137, 1), outcome.err
    assert "giving up: reset_limit in [elastic] is 1" in outcome.err


@pytest.mark.thorough
@pytest.mark.parametrize("python", [TENSORFLOW, CURRENT], ids=["tf", "torch"])
def test_keras(cluster, python):
    command = program("fitted.py", "arrays", python=python)
    outcome = cluster.launch("-np", 3, *command, mishaps="1.4:1:kill", on_failure="continue")
    assert (len(outcome.results), len(outcome.steps), "starting again" in outcome.err) == (2, 50, False)
    assert distance(*outcome.results) == 0
