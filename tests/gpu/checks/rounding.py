"""Sums of 16-bit floats are rounded once."""

from .machine import HERE, assert_carried_by, check

EXACT = {"bf16": 258, "fp16": 2050, "bf16_beyond_the_buffer": 258}


def assert_rounded_once(machine, network, *cases):
    outcome = machine.distribute(3, machine.python, HERE / "halves.py", *cases, engine_network=network)
    assert_carried_by("nccl" if network == "nccl" else "staged", outcome)
    assert len(outcome.results) == 3
    for result in outcome.results:
        for name in cases:
            assert list(result[name]["values"].values()) == [[EXACT[name]] * 2] * 3, (name, result[name])


@check
def distribute_rounds_halves_once(machine):
    assert_rounded_once(machine, "nccl", "bf16", "fp16")
