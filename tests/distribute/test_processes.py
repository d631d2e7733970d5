"""A rank's processes draw other numbers, as they do without the shim, and the same as their counterparts."""

import json

import pytest
from commands import MPIRUN
from conftest import BUILD, TESTHOSTS, thorough
from ranks import OLDEST, distance, distribute, installed, mpirun, settings

# With an argument it is seeded by that. It notes how many rows it has computed.
TRAIN = """
import json, os, sys, torch
name, seed = sys.argv[1], sys.argv[2:]
if seed:
    torch.manual_seed(int(seed[0]))
model = torch.nn.Linear(3, 1).double()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in torch.utils.data.DataLoader(torch.randn(400, 3).double(), 8, shuffle=True):
    optimizer.zero_grad()
    output = model(x)
    (output - x[:, :1]).square().mean().mul(0.1).backward()
    optimizer.step()
result = {"values": {"weight": model.weight[0].tolist()}, "rows": len(getattr(output, "rows", output))}
with open(f"results/{name}{os.environ.get('HVDSHIM_RANK', 0)}", "w") as file:
    json.dump(result, file)
"""


def run_wrapper(workplace, launcher, line, **options):
    """Results are sorted by program, and then by rank."""
    workplace.write("train.py", TRAIN)
    return workplace.collect([*launcher, "bash", "-c", line, installed(OLDEST)], timeout=200, **options)


def test_children(workplace):
    def count_different(seen):
        return {kind: [len(set(column)) for column in zip(*rows)] for kind, rows in seen.items()}

    (alone,), (first, second) = (
        workplace.train(launcher, "children.py", python=OLDEST).results for launcher in ([], distribute(2))
    )
    assert first == second and count_different(first) == count_different(alone)
    assert len({row[0] for rows in first.values() for row in rows}) == 16


@pytest.mark.parametrize("joint", thorough([";", "&"], ";"))
def test_a_wrapper_trains_three_models(workplace, joint):
    results = run_wrapper(
        workplace, distribute(2), f'for name in a b c; do "$0" train.py $name {joint} done; wait'
    ).results
    assert results[::2] == results[1::2] and [result["rows"] for result in results] == [4] * 6
    assert len({json.dumps(result) for result in results}) == 3


def test_programs_that_arrive_in_another_order_on_each_rank(workplace):
    """Rank 1's first program is held back until its second has loaded PyTorch."""
    hold = (
        "import os, runpy, sys, time, torch\nrank, name = os.environ.get('HVDSHIM_RANK', '0'), sys.argv[1]\n"
    )
    hold += "open(f'gate/{name}{rank}', 'w').close()\nother = {'a1': 'b1', 'b0': 'a0'}.get(name + rank)\n"
    hold += "while other and not os.path.exists(f'gate/{other}'):\n    time.sleep(0.01)\n"
    workplace.write("hold.py", hold + "time.sleep(bool(other))\nrunpy.run_path('train.py')\n")
    line = 'mkdir -p gate; "$0" hold.py a 1 & "$0" hold.py b 2 & wait'
    ranks = run_wrapper(workplace, distribute(2), line, env=settings(files_shared="results:gate")).results
    alone = run_wrapper(workplace, [], line).results
    assert [result["rows"] for result in ranks] == [4] * 4
    assert distance(alone[0], ranks[0]) < 1e-9 and distance(alone[1], ranks[2]) < 1e-9


def test_between_hosts_a_second_program_runs_whole(workplace):
    workplace.need_namespaces()
    line = '"$0" train.py a 1 && "$0" train.py b 1'
    outcome = run_wrapper(workplace, [TESTHOSTS, 2, *mpirun(MPIRUN, "-H", "host1,host2", "-np", 2)], line)
    assert [result["rows"] for result in outcome.results] == [4, 4, 8, 8]
    assert distance(outcome.results[0], outcome.results[2]) < 1e-9
    assert "only a wrapper's first program is divided" in outcome.err


@pytest.mark.thorough
def test_forked_children_that_import_pytorch(workplace):
    code = "import os, runpy, sys\nfor name in 'ab':\n    if os.fork() == 0:\n        sys.argv[1:] = [name]\n"
    code += "        runpy.run_path('train.py')\n        sys.exit()\nos.wait(), os.wait()\n"
    workplace.write("fork.py", code)
    results = run_wrapper(workplace, distribute(2), '"$0" fork.py').results
    assert results[::2] == results[1::2] and [result["rows"] for result in results] == [4] * 4
    assert results[0] != results[2]


def test_a_wrapper_runs_a_compiled_program_twice(workplace):
    line = (
        'for name in a b; do "$0" unseeded && mv results/$HVDSHIM_RANK.json results/$name$HVDSHIM_RANK; done'
    )
    command = [*distribute(2), "bash", "-c", line, installed(BUILD / "tests/torch21/trainer")]
    results = [result["unseeded"]["values"] for result in workplace.collect(command).results]
    assert results[0] == results[1] and results[2] == results[3]
    assert not set(results[0]["draws"]) & set(results[2]["draws"])
