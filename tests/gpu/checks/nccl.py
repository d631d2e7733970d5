"""Programs that call NCCL themselves."""

import re

from .machine import CHECKS, HERE, Unavailable, check, largest_gap


def arrays_of(outcome):
    return [result["arrays"] for result in outcome.results]


# Rank 0's counts: routed calls, their collectives, and why the others passed through.
NCCL_CASES = {
    "groups": (300, 1, {"alone": 3, "empty": 1}),
    "mixed_types": (128, 43, {"alone": 1, "operation": 3}),
    "streams": (17, 1, {"alone": 1}),
    "one_group_on_each_stream": (20, 4, {"alone": 4}),
    "communicators": (15, 3, {"alone": 3}),
    "split": (15, 3, {"alone": 3}),
    "abort": (15, 3, {"alone": 3}),
    "graph_capture": (20, 4, {"alone": 4, "graph_capture": 6}),
    "non_blocking": (5, 1, {"alone": 1, "communicator": 6}),
    "registered": (5, 1, {"alone": 1, "registered": 6}),
    "errors": (5, 1, {"alone": 2, "communicator": 1, "empty": 5}),
    "one_thread_with_two_gpus": (10, 2, {"alone": 2}),
}


def compare_with_stock(machine, case):
    count = 1 if case == "one_thread_with_two_gpus" else 3
    if count == 1 and machine.gpus < 2:
        raise Unavailable("it needs two GPUs")
    stock = machine.nccl(case, count)
    routed = machine.nccl(case, count, **machine.preloaded())
    assert arrays_of(routed) == arrays_of(stock), "the results differ"
    assert "hvdshim" not in routed.err, routed.err
    report = routed.report
    counts = report["routed"], report["collectives"], report["passed_through_by_reason"]
    assert counts == NCCL_CASES[case], counts

    watched = machine.nccl(case, count, **machine.preloaded("watch"))
    assert watched.results == stock.results, "watching has changed something"
    assert watched.report["routed"] == 0
    assert watched.report["passed_through"] == report["routed"] + report["passed_through"]
    return stock, routed, watched


for name in NCCL_CASES:
    CHECKS[f"nccl_{name}"] = lambda machine, case=name: compare_with_stock(machine, case)


@check
def nccl_is_watched_by_default(machine):
    report = machine.nccl("one_group_on_each_stream", 2, LD_PRELOAD=machine.build / "libhvdshim.so").report
    assert (report["library"], report["ranks"], report["routed"]) == ("NCCL", 2, 0)
    assert report["passed_through"] == report["gpu_timed"] == 24
    assert report["gpu_microseconds"] > 0 and report["watched_microseconds"] > 0


@check
def nccl_compression(machine):
    """Only rank 0's setting counts."""
    stock = arrays_of(machine.nccl("fractions", 2))[0]
    for kind, step in (("fp16", 2**-10), ("bf16", 2**-7)):
        outcome = machine.nccl(
            "fractions",
            2,
            **machine.preloaded(),
            engine_compression=kind,
            on_rank_1={"engine_compression": "none"},
        )
        first, second = arrays_of(outcome)
        assert first == second
        gaps = [largest_gap(*pair) for pair in zip(first, stock)]
        assert all(step / 8 < gap <= 2 * step for gap in gaps[:4]) and gaps[4:] == [0, 0, 0], gaps
        assert (outcome.report["routed"], outcome.report["collectives"]) == (6, 4)


@check
def nccl_with_a_small_buffer(machine):
    stock = arrays_of(machine.nccl("groups", 2))
    small = machine.nccl("groups", 2, **machine.preloaded(), fusion_threshold="16KiB")
    assert arrays_of(small) == stock
    assert small.report["routed"] > 100 < small.report["passed_through_by_reason"]["memory"]
    none = machine.nccl("groups", 2, **machine.preloaded(), on_rank_1={"engine_memory_limit": "1MiB"})
    assert arrays_of(none) == stock
    assert none.report["passed_through_by_reason"] == {"memory": 304} and "memory_limit" in none.err


@check
def nccl_rank_that_does_not_route(machine):
    for other in ({"LD_PRELOAD": ""}, {"intercept_nccl": "watch"}):
        options = {**machine.preloaded(), "launch_start_timeout": "1s", "on_rank_1": other}
        outcome = machine.nccl("streams", 2, ok=False, **options)
        assert "every rank needs that setting" in outcome.err, outcome.err


@check
def nccl_stall_and_mismatch(machine):
    watched = machine.preloaded("watch")
    err = machine.nccl("stuck", 2, ok=False, **watched, stall_abort_after="2s").err
    assert re.search(r"allreduce #4 \(11 x f32, sum\) has waited .* for rank 1 .* not reached", err), err
    assert " in stuck" in err, err
    err = machine.nccl("mismatched", 2, ok=False, **watched).err
    assert "ranks disagree" in err and "(9 x f32, max)" in err and "(9 x f32, sum)" in err, err


def ddp(machine):
    """Only on a real GPU. Two ranks, so that the order of a sum cannot differ."""
    stock = machine.ranks(2, machine.python, HERE / "ddp.py")
    for mode in ("watch", "route"):
        outcome = machine.ranks(2, machine.python, HERE / "ddp.py", **machine.preloaded(mode))
        assert outcome.results == stock.results
        assert outcome.report["passed_through"] >= 20
        assert outcome.report["routed"] == (19 if mode == "route" else 0)
