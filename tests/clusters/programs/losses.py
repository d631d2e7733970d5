"""Elastic scenarios, for either cluster. `make(least, most, **options)` gives an executor."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import processes
from hvdshim import JobError, PlacementTimeout, WorkerError
from scenarios import HERE, raises, rank, training, variables

QUICK = {"cooldown_range": (0.1, 0.1), "elastic_timeout": 90}


def restarts():
    return int(os.environ["HVDSHIM_RESTARTS"])


def lose_last_worker():
    """In the first attempt, the last rank kills the cluster's process that it runs under."""
    if not restarts() and rank() == int(os.environ["HVDSHIM_SIZE"]) - 1:
        os.kill(processes.task_above(os.getpid()), signal.SIGKILL)
        time.sleep(987)


def replaces_a_lost_worker(make):
    def fit():
        result, first_epoch = training().fit_from_checkpoint("function.pt", lose_last_worker)
        return result, (socket.gethostname(), restarts(), first_epoch)

    with make(2, 2, **QUICK) as executor:
        results, histories = zip(*executor.run(fit))
    assert histories == (("head", 1, 1), ("host1", 1, 1)), histories
    return results


def replaces_a_worker_of_a_command(make):
    with make(2, 2, **QUICK) as executor:
        executor.run_command([sys.executable, HERE / "losses.py"])
    assert Path("restarts").read_text() == "1"
    return [json.loads(Path(f"results/{number}.json").read_text()) for number in range(2)]


def restarts_after_exceptions(make):
    def fail_at_first():
        if rank() and not restarts():
            raise KeyError("no such shard")
        return rank(), restarts(), sys.argv[1:]

    with make(2, 2, reset_limit=1, settings={"elastic.resume_args": "--resume"}, **QUICK) as executor:
        assert executor.run(fail_at_first) == [(0, 1, ["--resume"]), (1, 1, ["--resume"])]
        with raises(WorkerError, "rank 1 ", "ZeroDivisionError", "reset_limit in [elastic] is 1") as caught:
            executor.run(lambda: 1 / (1 - rank()))
        assert (caught[0].rank, caught[0].status) == (1, 1)
        assert isinstance(caught[0].__cause__, ZeroDivisionError)
        with raises(JobError, "status is 3", "giving up"):
            executor.run_command(["sh", "-c", "exit 3"])
        with raises(JobError, "before the function returned"):
            executor.run(os._exit, [0])
        with raises(ValueError, "cannot keep objects"):
            executor.execute(len)


def takes_what_there_is(make):
    """The tasks that never started must not take the resources afterwards, or the second would get none."""
    for _ in range(2):
        with make(2, 3, placement_timeout=60) as executor:
            assert executor.run(variables, ["HVDSHIM_SIZE"]) == [["2"], ["2"]]


def finds_too_few_workers(make):
    with raises(PlacementTimeout, "within 3 s", "at least 3 "):
        make(3, 4, placement_timeout=3).start()
    assert not processes.until_empty(processes.of_jobs)


def says_why_no_worker_starts(make):
    executor = make(2, 2)
    occupy = executor._placement.occupy
    executor._placement.occupy = lambda credentials: occupy(credentials._replace(secret="wrong"))
    with raises(JobError, "could not start", "cannot reach the driver"):
        executor.start()
    assert not processes.until_empty(processes.of_jobs)


def refuses_elastic_mistakes(make):
    for text, numbers, options in (
        ("(3) must be at most max_", (3, 2), {}),
        ("whole number from 1", (0, 2), {}),
        ("whole number from 1", (1, 2.5), {}),
        ("reset_limit must", (1, 2), {"reset_limit": -1}),
        ("elastic_timeout must", (1, 2), {"elastic_timeout": "1h"}),
        ("cooldown_range must", (1, 2), {"cooldown_range": 5}),
        ("cooldown_range must", (1, 2), {"cooldown_range": (9, 1)}),
    ):
        with raises(ValueError, text):
            make(*numbers, **options)
    with raises(ValueError, "cannot keep objects"):
        make(1, 2).start(list)


def start_endless_training(executor):
    def fit():
        trainer = training().Trainer(0.001)
        while True:
            trainer.epoch()
            Path("training").touch()

    Path("training").unlink(missing_ok=True)
    future = executor.run_remote(fit)
    assert not processes.until_empty(lambda: not future.done() and not Path("training").exists())
    assert not future.done(), future.exception()
    return future


def shuts_down_in_training(make):
    with make(2, 2) as executor:
        future = start_endless_training(executor)
    with raises(JobError, "was shut down"):
        future.result(0)


def dies_in_training(make):
    executor = make(2, 2)
    executor.start()
    start_endless_training(executor)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    training().record(training().fit_from_checkpoint("command.pt", lose_last_worker)[0])
    Path("restarts").write_text(str(restarts()))
