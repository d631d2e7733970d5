"""Under `distribute`, a PyTorch script sees the whole batch."""

import os

import pytest
from conftest import thorough
from ranks import CURRENT, OLDEST, SCRIPTS, Workplace, cases_in, distance, distribute, settings, shared_runs

VERSIONS = pytest.mark.parametrize("python", thorough([CURRENT, OLDEST], OLDEST), ids=["current", "torch2.1"])
SAME_DRAWS = {"_HVDSHIM_SAME_DRAWS": "1"}
WHOLE = cases_in(SCRIPTS.glob("whole_*.py"))
WITH_DROPOUT = [name for name in WHOLE if name.startswith(("checkpoint", "dropout", "language"))]

PRINTING = [path.stem for path in sorted((SCRIPTS / "scripts").glob("*.py")) if path.stem != "graph_batches"]
PRINTING += ["graph_batches same", "graph_batches mixed"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return shared_runs(tmp_path_factory)


@pytest.mark.parametrize("name", PRINTING)
@pytest.mark.parametrize("ranks", thorough([2, 3], 2))
def test_a_script_prints_what_it_prints_alone(run, ranks, name):
    (alone,), shared = (run(count, CURRENT, "run_scripts.py", *PRINTING).results for count in (0, ranks))
    assert alone[name]["printed"] and all(rank[name]["printed"] == alone[name]["printed"] for rank in shared)
    assert shared[0][name]["rows"] / alone[name]["rows"] < 1 / ranks + 0.17


def assert_alike(alone, ranks, name):
    expected, first = alone.results[0][name], ranks.results[0][name]
    assert all(result[name]["values"] == first["values"] for result in ranks.results)
    assert distance(expected, first) < 1e-9 and first.get("words") == expected.get("words")


@pytest.mark.parametrize("name", [name for name in WHOLE if name not in WITH_DROPOUT])
@VERSIONS
def test_looking_across_the_batch(run, python, name):
    ranks = run(3, python, "whole.py")
    assert_alike(run(0, python, "whole.py"), ranks, name)
    if name.startswith(("native", "never")):
        assert bool(ranks.results[0][name]["replays"]) == name.startswith("native")


@VERSIONS
def test_dropout_with_the_draws_of_one_process(run, workplace, python):
    ranks = workplace.train(distribute(3), "whole.py", *WITH_DROPOUT, python=python, env=SAME_DRAWS)
    for name in WITH_DROPOUT:
        assert_alike(run(0, python, "whole.py"), ranks, name)


@VERSIONS
def test_a_checkpoint_repeats_a_ranks_own_dropout(run, python):
    """Both kinds draw the same masks in the forward pass, so a wrong recomputation would set them apart."""
    results = run(3, python, "whole.py").results[0]
    weights = [
        {"values": {key: value for key, value in results[name]["values"].items() if ".1." not in key}}
        for name in ("checkpoint_reentrant", "checkpoint_not_reentrant", "checkpoint_none")
    ]
    assert distance(weights[0], weights[2]) < 1e-9 and distance(weights[1], weights[2]) < 1e-9


@pytest.mark.parametrize(
    ("python", "ranks"), thorough([(CURRENT, 3), (OLDEST, 2)], (OLDEST, 2)), ids=["current", "torch2.1"]
)
@pytest.mark.parametrize("count", thorough([80, 500], 500))
def test_random_programs(workplace, python, ranks, count):
    """HVD_TEST_SEED picks others."""
    seeds = 1000 * int(os.environ.get("HVD_TEST_SEED", "0")) + 500 * (python == OLDEST), count
    alone, shared = (
        workplace.train(launcher, "random_programs.py", *seeds, python=python)
        for launcher in ([], distribute(ranks))
    )
    assert len(alone.results[0]) == seeds[1] and shared.report["divided_work"] > shared.report["work"] / 2
    for seed in alone.results[0]:
        assert_alike(alone, shared, seed)


@pytest.mark.parametrize(
    ("python", "samples"), thorough([(CURRENT, 3), (OLDEST, 3), (CURRENT, 150)], (OLDEST, 3), (CURRENT, 150))
)
def test_the_rules_on_pytorchs_own_samples(workplace, python, samples):
    outcome = workplace.train(
        distribute(3), "operators.py", samples, python=python, env=SAME_DRAWS, timeout=1500
    )
    assert [result["faults"] for result in outcome.results] == [{}] * 3
    counts = outcome.results[0]["counts"]
    assert counts["with a rule"] > 200 and counts["sharded"] > 2000, counts


def test_the_report_names_the_lines_that_gather(tmp_path):
    place = Workplace(tmp_path)
    script = place.write(
        'a "quoted" name.py',
        "import torch\n"
        "first, second = torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)\n"
        "for x in torch.utils.data.DataLoader(torch.randn(40, 4), 8):\n"
        "    x.flip(0)\n"
        "    second(first(x).sum(0)).sum().backward()\n"
        "    first(x).cumsum(0)\n",
    )
    report = place.collect([*distribute(2), OLDEST, script]).report
    assert report["gathers"] == [
        {"line": f"{script}:6", "count": 5, "bytes": 5 * 8 * 6 * 4},
        {"line": f"{script}:4", "count": 5, "bytes": 5 * 8 * 4 * 4},
    ]
    assert (report["divided_work"], report["work"]) == (5 * 2 * 48, 5 * (2 * 48 + 2))
    assert (report["samples"], report["own_samples"], report["divided_passes"]) == (40, 20, 5)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in cases_in([SCRIPTS / "lockstep.py"])
        if "clock" in name or "date" in name or "readings" in name
    ],
)
def test_the_clock_is_rank_0s(run, name):
    first, *others = run(3, OLDEST, "lockstep.py").results
    assert all(other[name]["values"] == first[name]["values"] for other in others)


@VERSIONS
def test_ranks_that_round_apart_read_and_keep_the_same(workplace, python):
    outcome = workplace.train(
        distribute(2), "lockstep.py", "rounding_apart", python=python, env={"UNEVEN": "1"}
    )
    first, second = (result["rounding_apart"]["values"] for result in outcome.results)
    assert first == second and first["threads"] == [1]


def test_own_samples_with_a_collate_function(run, workplace):
    name = "flat_batches"
    ranks = workplace.train(
        distribute(3), "whole.py", name, python=OLDEST, env=settings(data_slice_by="indices")
    )
    assert_alike(run(0, OLDEST, "whole.py", name), ranks, name)
    assert ranks.report["divided_work"] == ranks.report["work"]
