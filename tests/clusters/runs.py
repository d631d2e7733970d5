"""For pytest: runs driver.py on the test hosts, where Ray and Spark can reach no real network."""

import json
import sysconfig
from pathlib import Path
from types import SimpleNamespace

from conftest import BUILD, ROOT, TESTHOSTS
from ranks import Workplace, assert_same_model, installed

HERE = Path(__file__).parent
PYTHON = BUILD / "tools/clusters/bin/python"
_alone = []


class Run:
    def __init__(self, tmp_path_factory, framework, where, scenarios):
        self.place = place = Workplace(tmp_path_factory.mktemp(framework))
        place.need_namespaces()
        for name in [name for name in place.env if name.startswith(("RAY_", "SPARK_", "PYSPARK_"))]:
            del place.env[name]
        env = {
            "HOME": str(place.temporary),
            "PYTHONPATH": f"{ROOT}/launch/python:{HERE}",
            **({} if where == "local" else {"PYSPARK_PYTHON": str(PYTHON)}),
            "SPARK_HOME": str(next(installed(PYTHON).parent.parent.glob("lib/*/site-packages/pyspark"))),
            "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # it starts faster
            "RAY_USAGE_STATS_ENABLED": "0",
            "MPI4PY": sysconfig.get_path("platlib"),
        }
        self.ended = place.run(
            TESTHOSTS, 1, PYTHON, HERE / "driver.py", framework, where, *scenarios, env=env, timeout=900
        )
        self.outcomes = json.loads((place.folder / "outcomes.json").read_text())

    def result(self, scenario):
        assert scenario in self.outcomes, f"the driver ended early:\n{self.ended.err[-5000:]}"
        outcome = self.outcomes[scenario]
        assert "error" not in outcome, f"{outcome['error']}\n{self.ended.err[-3000:]}"
        return outcome["result"]

    def assert_one_process_model(self, results):
        if not _alone:
            _alone.append(self.place.train([], HERE / "training.py", python=PYTHON))
        assert len(results) > 1
        assert_same_model(_alone[0], SimpleNamespace(results=results), "model")

    def assert_nothing_left(self, status):
        assert (self.outcomes["status"], self.outcomes["left"]) == (status, []), self.ended.err[-3000:]
