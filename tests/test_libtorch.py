"""A stripped C++ program in `distribute`, against the same program in one process."""

import pytest
from conftest import BUILD, LIBRARY, MPIRUN, TESTHOSTS, thorough
from ranks import Workplace, assert_same_model, distance, distribute, installed, mpirun, settings

VERSIONS = {"current": BUILD / "tests/torch/trainer", "oldest": BUILD / "tests/torch21/trainer"}


@pytest.fixture(scope="module", params=VERSIONS)
def trainer(request):
    return installed(VERSIONS[request.param])


@pytest.fixture(scope="module")
def alone(trainer, tmp_path_factory):
    place = Workplace(tmp_path_factory.mktemp("alone"))
    outcome = place.collect([trainer, "exact"], env={"OMP_NUM_THREADS": "1"})
    outcome.files = sorted(path.name for path in place.folder.iterdir())
    for prefix in ("plain", "sum_by_hand"):
        outcome.results[0].update(place.collect([trainer, prefix]).results[0])
    return outcome


def run(workplace, trainer, case, ranks=2, ok=True, **values):
    return workplace.collect([*distribute(ranks), trainer, case], env=settings(**values), ok=ok)


def assert_exact(alone, outcome):
    assert len(outcome.results[0]) == 17
    for name in outcome.results[0]:
        assert_same_model(alone, outcome, name, slack=0.1)
    assert "hvdshim" not in outcome.err


@pytest.mark.parametrize("ranks", thorough([2, 3], 2))
def test_preloading_alone_trains_the_same_models(workplace, trainer, alone, ranks):
    workplace.write("hvdshim.ini", f"[job]\nmode = distribute\n[launch]\nnp = {ranks}\nprogram = trainer\n")
    outcome = workplace.collect([trainer, "exact"], env={"LD_PRELOAD": str(LIBRARY)})
    assert len(outcome.results) == ranks
    assert_exact(alone, outcome)
    assert outcome.report["library"] == "libtorch"
    assert outcome.report["gradients_zero_copy"] and outcome.report["gradients_overlapped"]
    assert {path.name for path in workplace.folder.iterdir()} == {*alone.files, "hvdshim.ini", "report.json"}


def test_two_hosts(workplace, trainer, alone):
    workplace.need_namespaces()
    launcher = mpirun(MPIRUN, "-H", "host1:1,host2:1", "-np", 2)
    outcome = workplace.collect([TESTHOSTS, 2, *launcher, trainer, "exact_checkpoints"])
    assert outcome.report["hosts"] == 2
    assert_same_model(alone, outcome, "exact_checkpoints_and_validation")


def test_preloading_without_distribute_changes_nothing(workplace, trainer, alone):
    outcome = workplace.collect(
        [trainer, "exact_e"], env={"LD_PRELOAD": str(LIBRARY), "OMP_NUM_THREADS": "1"}
    )
    assert outcome.results[0]["exact_every_other_loss"] == alone.results[0]["exact_every_other_loss"]
    assert (outcome.err, outcome.report) == ("", None)


def test_unseeded_program(workplace, trainer):
    ranks = [result["unseeded"]["values"] for result in run(workplace, trainer, "unseeded", 3).results]
    assert all(rank[key] == ranks[0][key] for rank in ranks for key in ("weights", "split"))
    seen = [sample for rank in ranks for sample in rank["samples 1"][:-10]] + ranks[0]["samples 1"][-10:]
    assert sorted(seen) == list(range(610))
    for phase in ("first draws", "second draws"):
        draws = [draw for rank in ranks for draw in rank[phase][1:24]]
        assert len(set(draws)) == len(draws)


@pytest.mark.parametrize(
    ("case", "values", "expected"),
    [
        ("plain_0", {"optimizer_lr_scale": "linear"}, "plain_doubled"),
        ("plain_0", {"optimizer_op": "sum", "optimizer_predivide": 8}, "plain_doubled"),
        ("plain_0", {"optimizer_backward_passes_per_step": 2}, "plain_0"),
        ("plain_0", {"data_partition": "off", "optimizer_op": "adasum"}, "plain_0"),  # of equal changes
        ("plain_0", {"data_partition": "alternate"}, "plain_in_pairs"),
        ("plain_workers", {"data_partition": "alternate"}, "plain_in_pairs_later"),
        ("sum_by_hand", {"optimizer_loss_reduction": "sum"}, "sum_by_hand"),
    ],
)
def test_settings(workplace, trainer, alone, case, values, expected):
    for result in run(workplace, trainer, case, **values).results:
        assert distance(result[case], alone.results[0][expected]) < 1e-7


@pytest.mark.parametrize(
    ("case", "values"),
    [
        ("weights_from_the_clock", {}),
        ("more_data_on_rank_0", {"data_partition": "off"}),
        ("draws_its_own_batches", {"data_partition": "reseed"}),
        ("unshared_statistics", {"optimizer_sync_batchnorm": "off"}),
    ],
)
def test_ranks_that_differ_keep_one_model(workplace, trainer, case, values):
    first, second = (result[case]["values"] for result in run(workplace, trainer, case, **values).results)
    assert not set(first.pop("inputs", [])) & set(second.pop("inputs", []))
    assert first == second


@pytest.mark.parametrize(
    ("case", "ok", "message"),
    [
        ("sum_by_hand", True, "set loss_reduction = sum"),
        ("draws_its_own_batches", True, "set partition = reseed"),
        ("times_the_inverse_size", True, "set loss_reduction = mean"),
        ("skips_short_batches", True, "trained on none"),
        ("weights_made_anew", True, "update weights in place"),
        ("faulty_constant_size", False, "first step on a slice"),
        ("faulty_thread", False, "another thread"),
        ("faulty_drift", False, "different weights"),
        ("faulty_throw", False, "planted"),
        ("faulty_second_order", False, "create_graph"),
    ],
)
def test_what_cannot_be_followed_is_named(workplace, trainer, case, ok, message):
    assert message in run(workplace, trainer, case, ok=ok).err


def test_libtorch_that_fails_the_check_is_refused_by_name(workplace, trainer):
    preload = {"LD_PRELOAD": f"{LIBRARY}:{BUILD}/tests/libodd_torch.so"}
    outcome = workplace.collect([*distribute(2), trainer, "plain_0"], env=preload, ok=False)
    assert "libtorch_cpu.so: its tensors keep their sizes" in outcome.err


def test_static_libtorch_is_refused(workplace):
    outcome = workplace.collect([*distribute(2), BUILD / "tests/static_torch"], ok=False)
    assert "static_torch has libtorch linked in statically" in outcome.err
