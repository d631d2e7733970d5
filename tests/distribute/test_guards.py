"""What `distribute` cannot follow ends with a message that names the cause."""

import re

import pytest
from commands import MPIRUN
from conftest import LIBRARY, thorough
from ranks import CURRENT, HVDSHIM, OLDEST, distribute, settings

STOPS = {
    "ddp": "starts torch.distributed .* mode = accelerate",
    "fsdp": "starts torch.distributed",
    "mpi": "uses MPI, so it is distributed already",
    "step_in_backward": "steps inside backward",
    "other_device": "parameters on the CPU or a CUDA device, and one of this program's is .* on meta",
    "drifting": "ranks 0 and 1 have different weights after 8 backward passes",
    "scaling_the_loss": "ranks 0 and 1 compute with different values at or before .*common.py",
    "scaling_the_rows": "different values at or before .*faulty.py",
    "weighing_classes": "different values at or before .*faulty.py",
    "shifting_in_a_replay": "different values at or before .*faulty.py:\\d+, after 10 backward",
    "reading_the_storage": "Cannot access storage",
    "rate_apart": "differ in their optimizer's hyperparameters after 6",
    "leaving": r"rank 0 compares .* at \S+/common.py:\d+, and rank 1 has reached the end",
    "reading_alone": r"rank 0 gathers a tensor at \S+/faulty.py:\d+, and rank 1 adds up .* at \S+/faulty",
    "reading_in_a_thread": "needs the other ranks' rows of a batch in another thread",
    "reading_memory": "Tensor that doesn't have storage",
    "old_backward_hook": r"faulty.py:\d+ registers a backward hook .* use register_module_full_backward",
    "hook_on_a_node": r"faulty.py:\d+ registers a hook on a batch's grad_fn",
    "raising": r"\[rank 1\] IndexError",
    "killed": "rank 1 was ended by a signal: Killed",
    "never_training": "rank 1 has ended without training",
    "functional": "gradients that did not come from backward",
    "per_sample": "a row for each sample",
    "inner_step": "gradients for an inner step",
    "own_gradient": "Set loss_reduction",
    "fixed_size": "first step on a slice",
    "shuffled_apart": "were given different batches",
    "thread": "trains in a thread .* runs whole with the defaults",
}

WARNINGS = {
    "small_batches": "every rank does all the work.*fewer samples than there are ranks",
    "gathering_first": r"every rank does .* the work.*faulty.py:\d+ gathers the batch",
    "data_apart": "first batch differs between the ranks",
    "no_loader": "every rank does all the work.*set partition = reseed",
    "flat_batches": r"tensor of shape \(240,\).*set slice_by = indices",
}

# Under Adasum each rank has plain slices, and so more can go wrong.
ON_PLAIN_SLICES = (
    "functional",
    "per_sample",
    "inner_step",
    "own_gradient",
    "fixed_size",
    "no_loader",
    "flat_batches",
    "shuffled_apart",
    "data_apart",
    "thread",
)


def run_faulty(workplace, name, ok=True, **values):
    python = CURRENT if name in ("fsdp", "mpi") else OLDEST
    values.update({"optimizer_op": "adasum"} if name in ON_PLAIN_SLICES else {})
    return workplace.train(distribute(2), "faulty.py", name, python=python, ok=ok, env=settings(**values))


@pytest.mark.parametrize("name", thorough(STOPS, "fsdp", "scaling_the_rows", "weighing_classes"))
def test_stops(workplace, name):
    outcome = run_faulty(workplace, name, ok=False)
    assert re.search(STOPS[name], outcome.err)
    assert "finished" not in outcome.out
    if name == "raising":
        assert re.search(r"rank 1 failed with status 1. Its last lines:\n(.*\n)*    IndexError", outcome.err)
    assert (workplace.folder / "log.txt").read_text().startswith("buffered")


@pytest.mark.parametrize("name", WARNINGS)
def test_warns_once(workplace, name):
    outcome = run_faulty(workplace, name)
    assert re.search(WARNINGS[name], outcome.err)
    assert (outcome.err.count("hvdshim:"), outcome.out) == (1, "finished\n")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("no_loader", {"data_partition": "reseed"}), ("flat_batches", {"data_slice_by": "indices"})],
)
def test_the_advice_works(workplace, name, advice):
    outcome = run_faulty(workplace, name, **advice)
    assert "hvdshim" not in outcome.err
    assert outcome.report["divided_passes"] >= 39


@pytest.mark.parametrize("name", ["interrupted", "interrupted_in_backward"])
def test_a_caught_interrupt_is_no_failure(workplace, name):
    outcome = workplace.train(distribute(2), "faulty.py", name, python=OLDEST)
    assert outcome.out == "saved\nfinished\n"
    messages = [line for line in outcome.err.splitlines() if "rank 0:" in line]
    assert all("a signal has stopped" in line for line in messages), outcome.err


def test_a_rank_without_the_shim_is_named(workplace):
    variables = {"LD_PRELOAD": LIBRARY, **settings(job_mode="distribute", launch_start_timeout="1s")}
    first = [flag for name, value in variables.items() for flag in ("-x", f"{name}={value}")]
    outcome = workplace.train(
        [MPIRUN, "-np", 1, "sleep", 60, ":", "-np", 1, *first], "faulty.py", "plain", python=OLDEST, ok=False
    )
    assert "rank 0 has not shown up" in outcome.err


@pytest.mark.parametrize(("name", "hints"), [("plain", 1), ("ddp", 0)])
def test_hint_at_the_mode(workplace, name, hints):
    separate = ["sh", "-c", 'mkdir "$OMPI_COMM_WORLD_RANK" && cd "$OMPI_COMM_WORLD_RANK" && exec "$@"', "sh"]
    outcome = workplace.train([HVDSHIM, "run", "-np", 2, *separate], "faulty.py", name, python=OLDEST)
    assert outcome.out.count("finished") == 2
    assert outcome.err.count("set mode = distribute") == hints


def test_a_rank_that_exits_keeps_its_status(workplace):
    script = "import os, sys, torch\nw = torch.nn.Linear(1, 1)\nfor step in range(9):\n"
    script += (
        "    w(torch.ones(1)).backward()\n    if step == 3 and os.environ['HVDSHIM_RANK'] == '1': sys.exit(7)"
    )
    outcome = workplace.collect([*distribute(2), OLDEST, "-c", script], ok=False)
    assert (outcome.status, "rank 1 failed with status 7" in outcome.err) == (7, True)
