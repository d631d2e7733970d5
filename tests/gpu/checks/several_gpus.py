"""Scripts that choose their GPUs themselves."""

import os

from .machine import HERE, Unavailable, assert_same_models, check

TRAINING = ("batch_norm_in_chunks", "loss_of_each_chunk", "one_device")


@check
def distribute_a_script_that_names_two_gpus(machine):
    if machine.gpus < 2:
        raise Unavailable("it needs two GPUs")
    two = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1::-1])
    command, settings = (
        [machine.python, HERE / "several_gpus.py", *TRAINING],
        {"TWO_GPUS": two, "MOCK_GPUS": 8},
    )
    alone = machine.distribute(0, *command, **settings)
    outcome = machine.distribute(2, *command, "facts", **settings)
    first, second = (result.pop("facts")["values"] for result in outcome.results)
    assert_same_models(alone, outcome)
    uuids = first.pop("uuids")
    assert uuids[0] != uuids[1] and second.pop("uuids") == uuids[::-1]
    expected = {"loaded on": 1, "counted": [1, 1], "seeds": [0, 0], "replicas draw alike": True}
    assert first == second == expected, first
