"""The executor on real Ray. The scenarios, with their assertions, are in clusters/."""

import pytest
from clusters.runs import OnEither, Run

ON_HOSTS = [
    "refuses_mistakes",
    "shares_out_hosts_and_gpus",
    "passes_options_and_results",
    "keeps_its_secret_on_hosts",
    "survives_a_dead_worker",
    "notices_a_lost_task",
    "gives_resources_back",
]
LOCAL = [
    "times_out",
    "listens_on_loopback",
    "passes_options_and_results",
    "keeps_its_secret",
    "survives_a_dead_worker",
    "stops_ranks_that_wait_for_a_failed_one",
    "reports_different_weights_at_shutdown",
    "says_why_a_task_cannot_start",
    "shuts_down_while_busy",
    "shuts_down_when_interrupted",
    "accelerates",
    "notices_a_lost_task",
    "uses_the_current_placement_group",
    "gives_resources_back",
]
TRAINING = ["trains_a_script", "trains_in_workers"]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return Run(tmp_path_factory, "ray", "local", [*LOCAL, *TRAINING, "dies_as_the_driver"])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    return Run(tmp_path_factory, "ray", "cluster", [*ON_HOSTS, *TRAINING, "dies_as_the_driver"])


@pytest.fixture(params=["cluster", pytest.param("local", marks=pytest.mark.thorough)])
def either(request):
    return request.getfixturevalue(request.param)


class TestEither(OnEither):
    pass


@pytest.mark.parametrize("scenario", ON_HOSTS)
def test_a_cluster_of_two_hosts(cluster, scenario):
    assert cluster.result(scenario) is None


def test_the_driver_shows_the_output_of_rank_0(either):
    assert either.ended.out.count("said0") == 1


@pytest.mark.thorough
@pytest.mark.parametrize("scenario", LOCAL)
def test_a_local_instance(local, scenario):
    assert local.result(scenario) is None


@pytest.mark.thorough
@pytest.mark.parametrize("scenario", ["gives_only_reserved_gpus", "notices_a_silent_host"])
def test_a_cluster_of_its_own(tmp_path_factory, scenario):
    run = Run(tmp_path_factory, "ray", "cluster", [scenario])
    assert run.result(scenario) is None
    run.assert_nothing_left(0)
