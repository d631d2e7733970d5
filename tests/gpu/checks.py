"""What must hold on a GPU. test_gpu.py runs it on the mocks, and run.py on a real one, without pytest."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from commands import LOCAL_NCCL, ON_ONE_GPU

HERE = Path(__file__).resolve().parent
SUPPORT = HERE.parent / "support"
CHECKS = {}


class Unavailable(Exception):
    pass


@dataclass
class Machine:
    build: Path
    gpus: int
    python: str = sys.executable  # with PyTorch
    trainer: Path | None = None  # built from tests/programs/libtorch
    mocks: Path | None = None  # their folder, if there is no real GPU
    timeout: float = 180
    references: dict = field(default_factory=dict)

    def environment(self, ranks, settings):
        env = {
            name: value for name, value in os.environ.items() if not name.startswith(("HVDSHIM_", "HOROVOD_"))
        }
        env.update(
            LOCAL_NCCL, _HVDSHIM_SYSTEM_CONFIG="none", XDG_CONFIG_HOME="/none", PYTHONDONTWRITEBYTECODE="1"
        )
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SUPPORT), env.get("PYTHONPATH")]))
        env.update(ON_ONE_GPU if ranks > self.gpus else {})
        env.update({"GPU_MOCKS": str(self.mocks), "LD_LIBRARY_PATH": str(self.mocks)} if self.mocks else {})
        env["HVDSHIM_LOG_SUMMARY"] = "off"
        for name, value in {"report_file": "report.json", "files_shared": "results", **settings}.items():
            env[name if name.isupper() else f"HVDSHIM_{name.upper()}"] = str(value)
        return env

    def run(self, commands, ok=True):
        """Starts each with its environment. When one fails, the others are ended, as a launcher would."""
        with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
            folder, deadline = Path(name), time.monotonic() + self.timeout
            (folder / "results").mkdir()
            processes = [
                subprocess.Popen([str(word) for word in command], env=env, cwd=folder, stdout=log, stderr=log)
                for command, env in commands
            ]
            statuses = [None]
            while None in statuses and not any(statuses) and time.monotonic() < deadline:
                time.sleep(0.02)
                statuses = [process.poll() for process in processes]
            for process in processes:
                process.kill()
                process.wait()
            log.seek(0)
            err, report = log.read(), folder / "report.json"
            assert any(statuses) or None not in statuses, f"it hangs\n{err[-3000:]}"
            assert any(statuses) != ok, f"statuses {statuses}\n{err[-3000:]}"
            results = [json.loads(path.read_text()) for path in sorted((folder / "results").iterdir())]
            return SimpleNamespace(
                results=results, err=err, report=report.exists() and json.loads(report.read_text())
            )

    def ranks(self, count, *command, ok=True, on_rank_1=None, **settings):
        """A program that uses NCCL itself."""
        commands = []
        for rank in range(count):
            own = {"RANK": rank, "WORLD_SIZE": count, **settings, **(on_rank_1 or {} if rank == 1 else {})}
            own.update({"NCCL_HOSTID": f"rank{rank}"} if count > self.gpus else {})
            commands.append((command, self.environment(count, own)))
        return self.run(commands, ok)

    def preloaded(self, mode="route"):
        return {"LD_PRELOAD": self.build / "libhvdshim.so", "intercept_nccl": mode}

    def nccl(self, case, count=3, **options):
        return self.ranks(count, sys.executable, HERE / "nccl_program.py", case, **options)

    def distribute(self, count, *command, ok=True, **settings):
        launcher = [self.build / "hvdshim", "distribute", "-np", count] if count else []
        return self.run([([*launcher, *command], self.environment(count, settings))], ok)

    def train(self, count, *cases, **options):
        return self.distribute(count, self.python, HERE / "train.py", *cases, **options)

    def train_compiled(self, count, prefix, **options):
        if not self.trainer:
            raise Unavailable("there is no C++ compiler")
        preload = (
            {"LD_PRELOAD": f"{self.build}/libhvdshim.so:{self.mocks}/libtorch_mock.so"} if self.mocks else {}
        )
        return self.distribute(count, self.trainer, prefix, **preload, **options)

    def alone(self, *cases):
        if cases not in self.references:
            self.references[cases] = self.train(0, *cases)
        return self.references[cases]


def check(function):
    CHECKS[function.__name__] = function
    return function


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


def largest_gap(first, second):
    gaps = [abs(x - y) for x, y in zip(first, second, strict=True)]
    return math.inf if any(map(math.isnan, gaps)) else max(gaps)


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


def assert_same_models(alone, outcome, tolerance=1e-7):
    assert len(outcome.results) > 1
    for name, result in outcome.results[0].items():
        expected = alone.results[0][name]
        assert all(other[name]["values"] == result["values"] for other in outcome.results), name
        assert result["rows"] < expected["rows"], f"{name} was not divided"
        gap = max(largest_gap(values, result["values"][key]) for key, values in expected["values"].items())
        assert gap < tolerance, f"{name}: {gap}"


def assert_carried_by(way, outcome):
    report = outcome.report
    assert report["gradients_nccl"] + report["gradients_staged"] == report[f"gradients_{way}"] > 0, report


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


def ddp(machine):
    """Only on a real GPU. Two ranks, so that the order of a sum cannot differ."""
    stock = machine.ranks(2, machine.python, HERE / "ddp.py")
    for mode in ("watch", "route"):
        outcome = machine.ranks(2, machine.python, HERE / "ddp.py", **machine.preloaded(mode))
        assert outcome.results == stock.results
        assert outcome.report["passed_through"] >= 20
        assert outcome.report["routed"] == (19 if mode == "route" else 0)
