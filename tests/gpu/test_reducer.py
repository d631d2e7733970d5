"""libtorch's reducer on the mocks. checks/reducer.py has the same for PyTorch."""

import pytest
from conftest import BUILD
from gpu.checks.machine import Machine, largest_gap
from gpu.checks.reducer import PLAIN, SETTINGS, assert_within_limits
from ranks import installed

MOCKS = BUILD / "tests/mocks"


@pytest.mark.parametrize("settings", [{}, PLAIN], ids=["sharded", "plain"])
def test_compiled(settings):
    installed(MOCKS / "libtorch_mock.so")
    machine = Machine(BUILD, 8, trainer=BUILD / "tests/torch21/trainer", mocks=MOCKS, timeout=120)
    outcome = machine.train_compiled(2, "reducer", **SETTINGS, **settings)
    assert_within_limits(outcome)
    assert outcome.report["gradients_overlapped"]
    for result in outcome.results:
        gradients = result["reducer_rare_branch"]["values"]
        assert largest_gap(gradients["cpu"], gradients["cuda"]) < 1e-9
