"""For pytest: runs driver.py on the test hosts, where Ray and Spark can reach no real network."""

import json
import signal
import sysconfig
from types import SimpleNamespace

import pytest
from conftest import BUILD, ROOT, TESTHOSTS
from ranks import Workplace, assert_same_model, installed

PROGRAMS = ROOT / "tests/clusters/programs"
PYTHON = BUILD / "tools/clusters/bin/python"
# Both clusters have room for two elastic workers.
ELASTIC = [
    "refuses_elastic_mistakes",
    "finds_too_few_workers",
    "says_why_no_worker_starts",
    "takes_what_there_is",
    "restarts_after_exceptions",
    "shuts_down_in_training",
]
_alone = []


class Run:
    def __init__(self, tmp_path_factory, framework, where, scenarios):
        self.place = place = Workplace(tmp_path_factory.mktemp(framework))
        place.need_namespaces()
        for name in [name for name in place.env if name.startswith(("RAY_", "SPARK_", "PYSPARK_"))]:
            del place.env[name]
        env = {
            "HOME": str(place.temporary),
            "PYTHONPATH": f"{ROOT}/python:{PROGRAMS}",
            **({} if where == "local" else {"PYSPARK_PYTHON": str(PYTHON)}),
            "SPARK_HOME": str(next(installed(PYTHON).parent.parent.glob("lib/*/site-packages/pyspark"))),
            "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # it starts faster
            "RAY_USAGE_STATS_ENABLED": "0",
            "MPI4PY": sysconfig.get_path("platlib"),
        }
        self.ended = place.run(
            TESTHOSTS, 1, PYTHON, PROGRAMS / "driver.py", framework, where, *scenarios, env=env, timeout=900
        )
        self.outcomes = json.loads((place.folder / "outcomes.json").read_text())

    def result(self, scenario):
        assert scenario in self.outcomes, f"the driver ended early:\n{self.ended.err[-5000:]}"
        outcome = self.outcomes[scenario]
        assert "error" not in outcome, f"{outcome['error']}\n{self.ended.err[-3000:]}"
        return outcome["result"]

    def assert_one_process_model(self, results):
        if not _alone:
            _alone.append(self.place.train([], PROGRAMS / "training.py", python=PYTHON))
        assert len(results) > 1
        assert_same_model(_alone[0], SimpleNamespace(results=results), "model")

    def assert_nothing_left(self, status):
        assert (self.outcomes["status"], self.outcomes["left"]) == (status, []), self.ended.err[-3000:]


class OnEither:
    """Tests for both frameworks, locally and on a cluster. The module supplies `either`."""

    def test_a_script_ends_with_its_one_process_weights(self, either):
        either.assert_one_process_model(either.result("trains_a_script"))

    @pytest.mark.parametrize("form", ["function", "class"])
    def test_workers_end_with_the_one_process_weights(self, either, form):
        either.assert_one_process_model(either.result("trains_in_workers")[form])

    def test_a_killed_driver_leaves_nothing(self, either):
        either.assert_nothing_left(-signal.SIGKILL)
