"""Scripts for one process, distributed."""

import os

from .machine import assert_carried_by, assert_same_models, check, largest_gap


@check
def distribute_over_nccl(machine):
    outcome = machine.train(3, engine_network="nccl", fusion_threshold="400KiB")
    assert_same_models(machine.alone(), outcome)
    assert_carried_by("nccl", outcome)
    assert outcome.report["gradients_overlapped"] > 50 and "hvdshim" not in outcome.err, outcome.err


@check
def distribute_on_a_shared_gpu(machine):
    one = {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "MOCK_GPU": "shared",
    }
    outcome = machine.train(2, fusion_threshold="400KiB", **one)
    assert_same_models(machine.alone(), outcome)
    assert_carried_by("staged", outcome)
    assert "some ranks share a GPU" in outcome.err


@check
def distribute_after_a_dry_run_on_the_cpu(machine):
    """In autograd's own thread, a checkpoint's batch norm would see only the rank's samples."""
    outcome = machine.train(2, "dry_run_first", data_partition="off")
    assert [result["dry_run_first"]["values"]["in_main_thread"] for result in outcome.results] == [[1]] * 2


@check
def distribute_large_gradients(machine):
    for network, way in (("nccl", "nccl"), ("mpi", "staged")):
        outcome = machine.train(
            2, "large", engine_network=network, optimizer_predivide=4 if way == "staged" else "auto"
        )
        assert_same_models(machine.alone("large"), outcome)
        assert_carried_by(way, outcome)


@check
def distribute_with_compression(machine):
    outcome = machine.train(
        2, "single_precision", engine_network="nccl", engine_compression="bf16", optimizer_predivide=3
    )
    losses = [
        run.results[0]["single_precision"]["values"]["losses"]
        for run in (machine.alone("single_precision"), outcome)
    ]
    assert 1e-6 < largest_gap(*losses) < 0.02


@check
def distribute_draws_and_never_waits(machine):
    first, second = machine.train(2, "dropout", "never_waits", engine_network="nccl").results
    assert first["never_waits"]["values"] == second["never_waits"]["values"] == {"reads": [0]}, first[
        "never_waits"
    ]
    unsynchronised = machine.train(2, "never_waits", engine_network="nccl", optimizer_sync_batchnorm="off")
    assert unsynchronised.results[0]["never_waits"]["values"] == {"reads": [0]}
    first, second = first["dropout"]["values"], second["dropout"]["values"]
    assert first["halves"] == second["halves"] and first["halves"][0] != first["halves"][1]
    assert (first["afterwards"], first["weights"]) == (second["afterwards"], second["weights"])


@check
def distribute_with_a_rank_that_ends_early(machine):
    outcome = machine.train(
        2, "own_loops", engine_network="nccl", data_partition="off", optimizer_sync_batchnorm="on"
    )
    expected, found = (run.results[0]["own_loops"]["values"] for run in (machine.alone("own_loops"), outcome))
    assert max(largest_gap(expected[key], found[key]) for key in expected) < 1e-7


@check
def distribute_compiled(machine):
    alone = machine.train_compiled(0, "gpu_exact")
    for count, network, way in ((3, "nccl", "nccl"), (2, "mpi", "staged")):
        outcome = machine.train_compiled(
            count, "gpu_exact", engine_network=network, fusion_threshold="100KiB"
        )
        assert_same_models(alone, outcome)
        assert_carried_by(way, outcome)
        assert way == "staged" or outcome.report["gradients_overlapped"]
    alone, ranks = (machine.train_compiled(count, "gpu_dropout") for count in (0, 2))
    assert_same_models(alone, ranks)
