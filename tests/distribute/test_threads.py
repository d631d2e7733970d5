"""Training outside the main thread is divided while that waits for it. Otherwise the program runs whole."""

import pytest
from conftest import ROOT, thorough
from ranks import (
    CURRENT,
    OLDEST,
    SCRIPTS,
    TENSORFLOW,
    assert_same_model,
    cases_in,
    distance,
    distribute,
    shared_runs,
)

CASES = cases_in([SCRIPTS / "threaded.py"])
DIVIDED = [name for name in CASES if not name.startswith("whole")]
KERAS = ROOT / "tests/programs/keras/threaded.py"
# The reason that is given, and how many passes are divided first.
WHOLE = {
    "whole_for_other_inputs": ("different inputs at", 5),
    "whole_for_another_shuffle": ("shuffle in other ways", 0),
    "whole_for_another_seed": ("random generators differ", 0),
    "whole_in_a_search": ("in a thread", 0),
    "whole_beside_a_busy_main_thread": ("in a thread", 0),
    "whole_in_the_middle_of_a_loop": ("in a thread", 45),
    "whole_after_a_divided_forward_pass": ("in a thread", 1),
    "whole_in_a_forked_child": ("in a child process", 40),
    "whole_in_a_spawned_child": ("in a child process", 40),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return shared_runs(tmp_path_factory)


def assert_whole(alone, ranks, name, reason):
    assert distance(alone.results[0][name], ranks.results[0][name]) < 1e-9
    (line,) = (line for line in ranks.err.splitlines() if "hvdshim" in line)
    assert "every rank does all the work from here on" in line and reason in line


@pytest.mark.parametrize("name", DIVIDED)
@pytest.mark.parametrize("python", thorough([OLDEST, CURRENT], CURRENT), ids=["torch2.1", "current"])
def test_divided(run, python, name):
    assert_same_model(run(0, python, "threaded.py"), run(3, python, "threaded.py", *DIVIDED), name)


@pytest.mark.parametrize("name", thorough(WHOLE, "whole_for_another_shuffle", "whole_in_a_spawned_child"))
@pytest.mark.parametrize("python", thorough([OLDEST, CURRENT], CURRENT), ids=["torch2.1", "current"])
def test_whole(run, workplace, python, name):
    ranks = workplace.train(distribute(2), "threaded.py", name, python=python)
    assert_whole(run(0, python, "threaded.py"), ranks, name, WHOLE[name][0])
    assert ranks.report["divided_passes"] >= WHOLE[name][1]


def test_a_thread_that_imports_pytorch_and_outlives_the_main_one(workplace):
    script = workplace.write(
        "late.py",
        "import threading\n"
        "def train():\n"
        "    import torch\n"
        "    torch.manual_seed(0)\n"
        "    model = torch.nn.Linear(3, 1)\n"
        "    for x in torch.randn(4, 8, 3):\n"
        "        model(x).square().mean().backward()\n"
        "    print(f'{model.bias.grad.item():.4f}')\n"
        "threading.Thread(target=train).start()\n",
    )
    alone, ranks = (workplace.collect([*launcher, OLDEST, script]) for launcher in ([], distribute(2)))
    assert (ranks.out, ranks.err, ranks.report["divided_passes"]) == (alone.out, "", 4)


@pytest.mark.parametrize("python", thorough([TENSORFLOW, CURRENT], CURRENT), ids=["tensorflow", "torch"])
def test_keras(run, workplace, python):
    alone, ranks = run(0, python, KERAS), workplace.train(distribute(2), KERAS, python=python)
    assert_same_model(alone, ranks, "divided_in_a_thread")
    assert_whole(alone, ranks, "whole_in_a_search", "in a thread")
