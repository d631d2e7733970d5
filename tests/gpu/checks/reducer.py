"""The reducer on a GPU: ranks that lack a gradient, side streams, and the memory of accumulation."""

from .machine import HERE, check

# One layer's gradient fills a bucket.
SETTINGS = {"engine_network": "nccl", "fusion_threshold": "256KiB"}
# With plain batches, the ranks' graphs differ. A sum scales the gradients on their way.
PLAIN = {"data_partition": "off", "optimizer_op": "sum"}
# A gradient is folded when the next arrives, so two are held, whatever the number of layers.
LIMITS = {"gap": 1e-9, "more_layers_held": 2.5, "moved": 0, "overwritten": 0, "unsafe_frees": 0}


def assert_within_limits(outcome):
    assert len(outcome.results) == 2 and all(outcome.results)
    for result in outcome.results:
        for name, found in result.items():
            for key, value in found["values"].items():
                if key in LIMITS:
                    values = value if isinstance(value, list) else [value]
                    assert all(each <= LIMITS[key] for each in values), f"{name}: {key} is {value}"


def run_cases(machine, *cases, **settings):
    program = machine.python, HERE / "reducer_program.py", *cases
    outcome = machine.distribute(2, *program, **SETTINGS, **settings)
    assert_within_limits(outcome)
    assert "hvdshim" not in outcome.err, outcome.err  # such as the warning that nothing is divided


@check
def reducer_with_sharded_tensors(machine):
    """Every rank takes the rare branch if any row does, so the kinds of branch need not all be tried."""
    run_cases(machine, "rare_branch", "freed_on_a_side_stream", "accumulation", "accumulation_in_16_bits")


@check
def reducer_with_plain_batches(machine):
    run_cases(machine, **PLAIN)
