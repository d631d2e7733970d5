"""Workers that are started one by one, and know only TF_CONFIG."""

import json
import shlex
import subprocess
import sys

import pytest
from conftest import LIBRARY, ROOT, TESTHOSTS
from ranks import HVDSHIM, OLDEST, TENSORFLOW, installed, settings

SCRIPTS = ROOT / "tests/programs/keras"
PRELOADED = ["env", f"LD_PRELOAD={LIBRARY}"]
DISTRIBUTE = settings(job_mode="distribute")
CLUSTER = {
    "worker": ["localhost:2223", "127.0.0.1:2224"],
    "evaluator": ["elsewhere:2225"],
    "chief": ["localhost:2222"],
}
TASKS = [("worker", 1), ("evaluator", 0), ("worker", 0), ("chief", 0)]


def config(kind, index, cluster=CLUSTER, **options):
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}}, **options)


def together(commands, cluster=CLUSTER):
    """A shell command that starts each task, and fails if one does."""
    lines = [
        f'TF_CONFIG={shlex.quote(config(*task, cluster))} {shlex.join(map(str, command))} & all="$all $!"'
        for task, command in commands.items()
    ]
    return [
        "sh",
        "-c",
        "\n".join([*lines, "for one in $all; do wait $one || failed=1; done; exit ${failed-0}"]),
    ]


def test_workers_form_one_job(workplace):
    """The script sets no seed, so this also shows which random numbers the ranks share."""
    train = [*PRELOADED, installed(TENSORFLOW), SCRIPTS / "unseeded.py"]
    look = [
        *PRELOADED,
        sys.executable,
        "-c",
        "import os; print('evaluator', os.getenv('HVDSHIM_RANK'), 'TF_CONFIG' in os.environ)",
    ]
    commands = {task: look if task[0] == "evaluator" else train for task in TASKS}
    outcome = workplace.collect(together(commands), env={**DISTRIBUTE, "KERAS_BACKEND": "tensorflow"})
    assert sorted(outcome.out.splitlines()) == ["evaluator None True", "finished"]
    assert "hvdshim" not in outcome.err
    assert (outcome.report["ranks"], outcome.report["divided_passes"]) == (3, 12)
    assert [path.name for path in workplace.folder.glob("*.keras")] == ["rank0.keras"]
    first = outcome.results[0]
    assert outcome.results == [first] * 3 and not first["sees"]
    for name in ("dropout", "graph", "eager", "numpy"):
        assert len({tuple(step) for step in first[name]}) == 8
    assert sorted(number for step in first["order"][4:] for number in step) == list(range(80))


def test_places_and_fresh_seeds(workplace):
    def ask():
        script = "echo $HVDSHIM_RANK $HVDSHIM_SIZE $PYTHONHASHSEED >results/$0\n"
        script += "until [ $(ls results | wc -l) = 4 ]; do sleep 0.05; done"
        commands = {
            task: [HVDSHIM, "distribute", "sh", "-c", script, f"{task[0]}{task[1]}"] for task in TASKS
        }
        workplace.run(*together(commands))
        assert not workplace.leftovers()
        paths = list((workplace.folder / "results").iterdir())
        found = {path.name: path.read_text().split() for path in paths}
        for path in paths:
            path.unlink()
        return found

    first, second = ask(), ask()
    seed = first["chief0"][2]
    assert first == {
        "chief0": ["0", "3", seed],
        "worker0": ["1", "3", seed],
        "worker1": ["2", "3", seed],
        "evaluator0": [],
    }
    assert second["chief0"][2] != seed


def test_a_killed_job_leaves_no_trace_in_the_next(workplace):
    """A copy of a running job's folder is what killing its cleanup daemons too would leave."""
    env = {"TF_CONFIG": config("chief", 0)}
    script = "echo $PYTHONHASHSEED; echo $_HVDSHIM_JOURNAL; env -u LD_PRELOAD cp -a $_HVDSHIM_JOURNAL kept"
    seed, journal = workplace.run(HVDSHIM, "distribute", "sh", "-c", script, env=env).out.split()
    (workplace.folder / "kept").rename(journal)
    assert workplace.run(HVDSHIM, "distribute", "printenv", "PYTHONHASHSEED", env=env).out.strip() != seed
    assert not workplace.leftovers()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (config("worker", 1, indent=2), "2"),
        (config("worker", "0"), "1"),
        ('{"job": {"a": [1.5e3, null, "\\"}"], "task": {}}, ' + config("worker", 0)[1:], "1"),
        (config("ps", 0), ""),
        (config("worker", 0, {"worker": ["localhost:1"]}), ""),
        ("{}", ""),
    ],
)
def test_forms(workplace, text, expected):
    workplace.run(
        *PRELOADED, "sh", "-c", "printf %s $HVDSHIM_RANK >results/rank", env={**DISTRIBUTE, "TF_CONFIG": text}
    )
    assert (workplace.folder / "results/rank").read_text() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (config("chief", 0)[:-1], "not valid JSON"),
        (config("chief", 0).replace('"', "'"), "not valid JSON"),
        (" " * 100001, "more than 100,000 bytes"),
        ("[" * 10000, "not valid JSON"),
        (config("chief", 0).replace("cluster", "clusters"), 'has no "cluster"'),
        (config("worker", 2), "not in its cluster"),
        (config("worker", 0, {"worker": ["a:1", "b:1"]}), "on several hosts"),
        (config("worker", 0, {"worker": [1, 2]}), "not a string"),
        (config("worker", 0, {"worker": "a:1"}), "must list"),
    ],
    ids=range(9),
)
def test_errors(workplace, text, message):
    outcome = workplace.run(*PRELOADED, "echo", "ran", env={**DISTRIBUTE, "TF_CONFIG": text}, ok=False)
    assert (outcome.status, outcome.out, message in outcome.err) == (2, "", True)
    assert workplace.run(*PRELOADED, "echo", "ran", env={"TF_CONFIG": text}).out == "ran\n"


def test_one_index_for_two_workers(workplace):
    command, env = [str(HVDSHIM), "distribute", "sh", "-c"], {"TF_CONFIG": config("chief", 0)}
    first = [*command, "echo seated; cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(first, cwd=workplace.folder, env={**workplace.env, **env}, **pipes) as process:
        process.stdout.readline()
        outcome = workplace.run(*command, "true", env=env, ok=False)
    assert "each needs its own index" in outcome.err


def test_a_restarted_worker_waits_for_the_old_job_to_end(workplace):
    """The chief outlives the worker's first run, and is started again too."""
    train = "import torch; torch.nn.Linear(1, 1)(torch.ones(1)).backward()"
    run = shlex.join([str(HVDSHIM), "distribute", "sh", "-c"])
    note = "echo $PYTHONHASHSEED >results/$HVDSHIM_RANK"
    first = f'{note}-old; {installed(OLDEST)} -c "{train}"; sleep $((1 - HVDSHIM_RANK))'
    second = f"{note}-new; until [ $(ls results | wc -l) = 4 ]; do sleep 0.05; done"
    twice = ["sh", "-c", f"{run} {shlex.quote(first)} && {run} {shlex.quote(second)}"]
    cluster = {"worker": ["localhost:1", "localhost:2"]}
    new, old, other_new, other_old = workplace.collect(
        together({("worker", index): twice for index in (0, 1)}, cluster)
    ).results
    assert new == other_new != old == other_old


def test_a_worker_that_never_comes(workplace):
    env = {**DISTRIBUTE, **settings(launch_start_timeout="200ms"), "TF_CONFIG": config("chief", 0)}
    outcome = workplace.train(
        PRELOADED, SCRIPTS / "faulty.py", "plain_fit", python=TENSORFLOW, env=env, ok=False
    )
    assert "rank 1 has not shown up" in outcome.err


def test_a_strategy_is_unharmed_in_accelerate(workplace):
    workplace.need_namespaces()
    cluster = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}

    def run(*prefix):
        command = [*prefix, installed(TENSORFLOW), SCRIPTS / "faulty.py", "workers"]
        job = together({("worker", index): command for index in (0, 1)}, cluster)
        return workplace.collect([TESTHOSTS, 1, *job], env={"KERAS_BACKEND": "tensorflow"})

    stock, preloaded = run(), run(*PRELOADED)
    assert stock.out.count("finished") == preloaded.out.count("finished") == 2
    assert len(stock.results) == 2 and preloaded.results == stock.results
    assert "hvdshim" not in preloaded.err
