"""Batch norm over all ranks: its values, and what a layer costs."""

import json
import tempfile
from collections import Counter
from pathlib import Path

from .machine import HERE, check, largest_gap

PROGRAM = HERE / "batchnorm_program.py"
# Of a layer, forward and backward. One kernel counts the batches. Only the mocks count reads and collectives.
COST = {"kernels": 11, "copies": 0, "meetings": 2, "reads": 0, "collectives": 2}


def with_meetings(start, *arguments, **settings):
    """Also returns rank 0's collectives on the host, by purpose, from each backward pass to the next."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "timeline.json"
        outcome = start(*arguments, engine_network="nccl", timeline_file=path, **settings)
        events = [event for event in json.loads(path.read_text()) if event["pid"] == 1 and "name" in event]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    passes = [Counter()]
    for purpose in (rows[event["tid"]] for event in events if event["name"] == "ALLREDUCE"):
        if purpose == "the program begins a backward pass":
            passes.append(Counter())
        if purpose.startswith("the program "):
            passes[-1][purpose.removeprefix("the program ")] += 1
    return outcome, passes[1:]


def compare_with_one_process(machine, ranks, *arguments, **settings):
    if PROGRAM not in machine.references:
        machine.references[PROGRAM] = machine.distribute(0, machine.python, PROGRAM).results[0]
    command = machine.python, PROGRAM, *arguments
    outcome, meetings = with_meetings(machine.distribute, ranks, *command, **settings)
    costs = [result.pop("cost") for result in outcome.results]
    for name, result in outcome.results[0].items():
        expected = machine.references[PROGRAM][name]
        assert all(other[name]["values"] == result["values"] for other in outcome.results if other[name]), (
            name
        )
        assert result["rows"] < expected["rows"], f"{name} was not divided"
        assert set(expected["values"]) - {"loss"} <= set(result["values"]), name
        for key, values in result["values"].items():
            wanted = expected["values"][key]
            assert largest_gap(wanted, values) < result["rounding"] * max(1, *map(abs, wanted)), (name, key)

    cost = {**costs[0], "meetings": meetings[13].total() - meetings[11].total()}
    assert all(count == COST[name] for name, count in cost.items() if name != "kernels"), cost
    assert cost.get("kernels", 0) <= COST["kernels"], cost


@check
def batch_norm_on_sharded_tensors(machine):
    compare_with_one_process(machine, 2)


@check
def batch_norm_on_plain_batches(machine):
    compare_with_one_process(machine, 3, "plain", data_partition="off", optimizer_sync_batchnorm="on")


@check
def batch_norm_compiled(machine):
    """With `off`, both ranks have all of each batch, which changes only the running variance."""
    case = "gpu_exact_batch_norm_and_a_sum"
    expected = machine.train_compiled(0, case).results[0][case]["values"]
    for partition, keys in (("slice", expected), ("off", ["weights"])):
        outcome, meetings = with_meetings(
            machine.train_compiled, 2, case, data_partition=partition, optimizer_sync_batchnorm="on"
        )
        found, other = (result[case]["values"] for result in outcome.results)
        assert all(found[key] == other[key] and largest_gap(expected[key], found[key]) < 1e-7 for key in keys)
        layers, last = 2, meetings[-2]
        assert last["is in batch norm"] + last["exchanges the model's state or a metric"] == 2 * layers, last
