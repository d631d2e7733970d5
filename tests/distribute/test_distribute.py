"""`distribute` against the same script in one process."""

import collections

import pytest
from commands import MPIRUN
from conftest import LIBRARY, MPI5, TESTHOSTS, thorough, unavailable
from ranks import (
    CURRENT,
    OLDEST,
    SCRIPTS,
    assert_same_model,
    cases_in,
    distance,
    distribute,
    mpirun,
    settings,
    shared_runs,
)

EXACT = cases_in(SCRIPTS.glob("exact_*.py"))
VARIED = (
    "adam",
    "batch_norm",
    "tied_frozen_unused",
    "aliased_gradients",
    "sparse_embeddings",
    "gan",
    "workers_fork",
    "resuming",
)
VERSIONS = pytest.mark.parametrize("python", thorough([CURRENT, OLDEST], OLDEST), ids=["current", "torch2.1"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Starting PyTorch takes longer than the cases, so they share their runs."""
    return shared_runs(tmp_path_factory)


@pytest.mark.parametrize("name", EXACT)
@VERSIONS
def test_same_weights_on_3_ranks(run, python, name):
    assert_same_model(run(0, python, "exact.py"), run(3, python, "exact.py"), name)


@pytest.mark.parametrize("name", VARIED)
@pytest.mark.parametrize("ranks", [2, 4])
def test_some_cases_on_2_and_4_ranks(run, ranks, name):
    assert_same_model(run(0, OLDEST, "exact.py"), run(ranks, OLDEST, "exact.py", *VARIED), name)


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.thorough
def test_same_weights_on_2_and_4_ranks(run, ranks, name):
    assert_same_model(run(0, CURRENT, "exact.py"), run(ranks, CURRENT, "exact.py"), name)


@VERSIONS
def test_gradients_are_summed_in_place(run, python):
    report = run(3, python, "exact.py").report
    assert (report["mode"], report["ranks"], report["passed_through"]) == ("distribute", 3, 0)
    assert report["routed"] > report["gradients"] > report["gradients_zero_copy"] > 400
    assert report["gradients_overlapped"] > 50


@pytest.mark.thorough
def test_copying_gives_the_same_bits(run, workplace):
    copying = workplace.train(
        distribute(3), "exact.py", "adam", "gan", python=OLDEST, env=settings(engine_zero_copy="off")
    )
    assert copying.report["gradients_zero_copy"] == 0
    assert all(
        result == run(3, OLDEST, "exact.py").results[0][name] for name, result in copying.results[0].items()
    )


ROUNDED = ("autocast_off", "autocast_bf16", "autocast_fp16", "bf16_weights")
COMPILED = ("compiled_model", "compiled_step")


@pytest.mark.parametrize("name", ROUNDED + COMPILED)
def test_own_precision(run, name):
    alone, ranks = (run(count, CURRENT, "inexact.py", *ROUNDED, *COMPILED) for count in (0, 2))
    if name == "autocast_fp16":  # a rank's part of a gradient may fit where the whole overflows
        (own,), *scales = (result[name]["values"].pop("scale") for result in (*alone.results, *ranks.results))
        assert scales in ([[own]] * 2, [[2 * own]] * 2)
    assert_same_model(alone, ranks, name, 0.03 if "16" in name else 1e-4)
    if name == "autocast_bf16":  # and no further from one process than that is from full precision
        results = alone.results[0]
        assert distance(results[name], ranks.results[0][name]) < 2 * distance(
            results[name], results["autocast_off"]
        )


@pytest.mark.thorough
def test_compiling_to_machine_code(run):
    name = "compiled_to_machine_code"
    assert_same_model(*(run(count, CURRENT, "inexact.py", name) for count in (0, 2)), name, 1e-4)


@pytest.mark.parametrize("name", ["scripted", *COMPILED])
@pytest.mark.thorough
def test_compilers_of_the_oldest_version(run, name):
    assert_same_model(
        *(run(count, OLDEST, "inexact.py", "scripted", *COMPILED) for count in (0, 2)), name, 1e-4
    )


@pytest.mark.parametrize(("name", "tolerance"), [("lightning", 1e-7), ("hugging_face", 1e-5)])
def test_trainers(run, name, tolerance):
    """GPT-2 computes its loss in float32."""
    assert_same_model(*(run(count, CURRENT, "trainers.py") for count in (0, 2)), name, tolerance)


OPTIONS = {
    "op_sum": settings(optimizer_op="sum", optimizer_predivide=1.5),
    "warm_up": settings(optimizer_lr_scale="sqrt", optimizer_lr_warmup=10),
    "accumulate": settings(optimizer_backward_passes_per_step=3),
    "hand_written_sum": settings(optimizer_loss_reduction="sum"),  # it changes nothing
    "alternate": settings(data_partition="alternate"),
    "own_shards": settings(data_partition="off"),
    "adasum": settings(optimizer_op="adasum"),
    "different_starts": {},
}


@pytest.mark.parametrize("name", thorough(OPTIONS, "warm_up", "hand_written_sum", "different_starts"))
def test_options(run, workplace, name):
    ranks = workplace.train(distribute(3), "options.py", name, 3, python=OLDEST, env=OPTIONS[name])
    assert_same_model(run(0, OLDEST, "options.py", name, 3), ranks, name, slack=0.1)
    if name == "accumulate":
        assert (ranks.report["backward_passes"], ranks.report["gradients"]) == (40, 14 * 6)


def test_ranks_that_end_early_serve_the_others(run, workplace):
    ranks = workplace.train(
        distribute(3), "options.py", "own_loops", 3, python=OLDEST, env=settings(data_partition="reseed")
    )
    assert [result["own_loops"]["rows"] for result in ranks.results] == [36, 28, 20]
    assert (
        distance(
            run(0, OLDEST, "options.py", "own_loops", 3).results[0]["own_loops"],
            ranks.results[0]["own_loops"],
        )
        < 1e-7
    )


def test_reseed_gives_each_rank_its_own_batches(workplace):
    results = workplace.train(
        distribute(2), "unseeded.py", python=OLDEST, env=settings(data_partition="reseed")
    ).results
    for key in ("validation", "weights"):
        assert sorted(results[0][key]) == sorted(results[1][key])
    later = [[step["samples"] for step in result["steps"] if step["epoch"]] for result in results]
    assert all(first != second for first, second in zip(*later, strict=True))


def test_unseeded(run):
    results = run(3, CURRENT, "unseeded.py").results
    for key in ("vocabulary", "start", "validation", "score", "weights", "end"):
        assert all(result[key] == results[0][key] for result in results), key
    assert results[0]["start"] != run(2, OLDEST, "unseeded.py").results[0]["start"]
    assert all(result["steps"] == results[0]["steps"] for result in results)
    samples, masks, noise = collections.defaultdict(list), [], []
    for step in results[0]["steps"]:
        samples[step["epoch"]] += step["samples"]
        masks += map(tuple, step["masks"])
        noise += step["noise"]
    training = sorted(set(range(300)) - set(results[0]["validation"]))
    assert [sorted(seen) for seen in samples.values()] == [training] * 3
    assert len(training) == 250 and samples[0] != samples[1]
    assert (len(set(masks)), len(set(noise))) == (len(masks), len(noise))


@pytest.mark.thorough
def test_mpirun_on_one_host(run, workplace):
    ranks = workplace.train(mpirun(MPIRUN, "-np", 2), "exact.py", "adam", python=OLDEST)
    assert_same_model(run(0, OLDEST, "exact.py"), ranks, "adam")


@pytest.mark.parametrize("launcher", thorough([MPIRUN, MPI5 / "bin/mpirun"], MPIRUN), ids=["ompi4", "ompi5"])
def test_mpirun_on_two_hosts(run, workplace, launcher):
    workplace.need_namespaces()
    if launcher != MPIRUN and not launcher.exists():
        unavailable("Open MPI 5 is not installed")
    del workplace.env["OMPI_MCA_rmaps_base_oversubscribe"]
    ranks = workplace.train(
        [TESTHOSTS, 2, *mpirun(launcher, "-H", "host1:2,host2:1", "-np", 3)],
        "exact.py",
        *VARIED,
        python=OLDEST,
    )
    assert (ranks.report["hosts"], len(ranks.results)) == (2, 3)
    assert ranks.report["gradients_overlapped"] > 100
    for name in VARIED:
        assert_same_model(run(0, OLDEST, "exact.py"), ranks, name)


def test_compression_between_hosts(run, workplace):
    workplace.need_namespaces()
    name = "single_precision"
    launcher = [TESTHOSTS, 2, *mpirun(MPIRUN, "-H", "host1,host2", "-np", 2, engine_compression="fp16")]
    alone, ranks = (
        run(0, OLDEST, "options.py", name, 2),
        workplace.train(launcher, "options.py", name, 2, python=OLDEST),
    )
    assert_same_model(alone, ranks, name, 1e-3)
    assert distance(alone.results[0][name], ranks.results[0][name]) > 1e-6
    assert "has not come to" not in ranks.err  # rank 0 writes its report while the others end MPI


def test_plain_preloading(run, workplace):
    workplace.write("hvdshim.ini", "[job]\nmode = distribute\n[launch]\nnp = 2\nprogram = ex*.py\n")
    ranks = workplace.train(["env", f"LD_PRELOAD={LIBRARY}"], "exact.py", "sgd", python=OLDEST)
    assert len(ranks.results) == 2
    assert_same_model(run(0, OLDEST, "exact.py"), ranks, "sgd")


def test_wrapper_with_two_programs(run, workplace):
    """They are isolated, and leave the folder with the settings."""
    workplace.write("job.ini", "[job]\nmode = distribute\n[launch]\nnp = 2\n")
    start = f"import runpy, sys; sys.path.append('{SCRIPTS}'); "
    start += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    wrapper = f'set -e; mkdir out; cd out; ln -s ../results .; "$0" -B -I -c "{start}" "$1" sgd; "$0" "$@"'
    ranks = workplace.train(
        [distribute(2)[0], "run", "--config", "job.ini", "bash", "-c", wrapper],
        "exact.py",
        "adam",
        python=OLDEST,
    )
    assert_same_model(run(0, OLDEST, "exact.py"), ranks, "adam")
