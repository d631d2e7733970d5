"""Autotune's rules. bench/autotune.py measures how well it chooses."""

import csv

import pytest
from commands import MPIRUN
from conftest import BUILD, TESTHOSTS, shim
from ranks import HVDSHIM, OLDEST, assert_same_model, mpirun

STEPS = BUILD / "bench/steps"  # checks every sum
QUICK = {
    "autotune_enabled": "on",
    "autotune_warmup_samples": 1,
    "autotune_steps_per_sample": 1,
    "autotune_log_file": "log.csv",
}


def samples_in(folder):
    return list(csv.DictReader((folder / "log.csv").read_text().splitlines()))


def tried(samples, column):
    return {sample[column] for sample in samples}


def test_ranks_switch_together_and_a_given_setting_stays(mpi4):
    flags = shim(
        **QUICK,
        autotune_bayes_opt_max_samples=6,
        autotune_save_file="tuned.ini",
        fusion_cycle_time="1ms",
        log_level="info",
    )
    outcome = mpi4.run([2, 2], *flags, STEPS, "nonblocking", 32, 2048, 0, 6)
    samples = samples_in(mpi4.sandbox.folder)
    assert [sample["warmup"] for sample in samples] == ["1"] + ["0"] * 6
    assert tried(samples, "cycle_microseconds") == {"1000"}
    assert all(
        len(tried(samples, column)) > 1
        for column in ("threshold_bytes", "algorithm", "hierarchical", "cache_capacity")
    )
    assert "autotune has chosen threshold = " in outcome.err
    saved = mpi4.sandbox.run(HVDSHIM, "config", "--config", "tuned.ini").out
    assert {line.split()[0] for line in saved.splitlines() if "tuned.ini" in line} == {
        "threshold",
        "cache_capacity",
        "algorithm",
        "hierarchical",
    }


def test_it_starts_from_the_clusters_file_and_takes_horovods_variables(mpi4):
    mpi4.sandbox.write("etc.ini", "[fusion]\nthreshold = 0\n")
    mine = mpi4.sandbox.write("mine.ini", "[log]\nlevel = info\n")
    values = {
        "": 1,
        "_LOG": "log.csv",
        "_WARMUP_SAMPLES": 0,
        "_STEPS_PER_SAMPLE": 5,
        "_BAYES_OPT_MAX_SAMPLES": 4,
        "_GAUSSIAN_PROCESS_NOISE": 0.1,
    }
    variables = [flag for name, value in values.items() for flag in ("-x", f"HOROVOD_AUTOTUNE{name}={value}")]
    outcome = mpi4.run(2, *shim(autotune_save_file=mine), *variables, STEPS, "nonblocking", 100, 16, 0, 2)
    samples = samples_in(mpi4.sandbox.folder)
    assert len(samples) == 4 and samples[0]["threshold_bytes"] == "0" != samples[1]["threshold_bytes"]
    assert tried(samples, "algorithm") == {"auto"}
    assert "autotune has not written it" in outcome.err and mine.read_text() == "[log]\nlevel = info\n"


def test_it_says_when_there_is_nothing_to_tune(mpi4):
    for values in ({}, {"intercept_mpi": "watch"}):
        assert (
            mpi4.run(2, *shim(**QUICK, **values), STEPS, "blocking", 10, 16, 0, 1).err.count(
                "nothing to tune"
            )
            == 1
        )


@pytest.mark.thorough
def test_a_script_trains_the_same_model(workplace):
    workplace.need_namespaces()
    launcher = [TESTHOSTS, 2, *mpirun(MPIRUN, "-H", "host1:2,host2:1", **QUICK)]
    cases = "adam", "tied_frozen_unused", "gan"
    alone, ranks = (workplace.train(words, "exact.py", *cases, python=OLDEST) for words in ([], launcher))
    for name in cases:
        assert_same_model(alone, ranks, name)
    assert len(tried(samples_in(workplace.folder), "algorithm")) > 1
