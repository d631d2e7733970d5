"""What a driver does, on either cluster. `make(workers, **options)` gives an executor."""

import contextlib
import json
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import processes
from hvdshim import JobError, PlacementTimeout, WorkerError
from hvdshim._cluster.channel import HANDSHAKE_SECONDS, Credentials, connect

HERE = Path(__file__).parent


@contextlib.contextmanager
def raises(kind, *texts):
    caught = []
    try:
        yield caught
    except kind as error:
        assert all(text in str(error) for text in texts), error
        caught.append(error)
    assert caught, f"no {kind.__name__}"


def rank():
    return int(os.environ["HVDSHIM_RANK"])


def variables(*names):
    return [os.environ.get(name) for name in names]


def training():
    import training  # only the ranks pay for PyTorch

    return training


def trains_a_script(make, workers=2):
    with make(workers) as executor:
        executor.run_command([sys.executable, HERE / "training.py"])
    return [json.loads(Path(f"results/{number}.json").read_text()) for number in range(workers)]


def trains_in_workers(make):
    executor = make(2)
    executor.start(lambda rate: training().Trainer(rate), [0.1])
    with executor:
        first = executor.execute_remote(lambda trainer: trainer.epoch())
        executor.execute_single(lambda trainer: trainer.epoch())
        assert first.result(0) == [None, None]
        by_class = executor.execute(lambda trainer: trainer.result())
        assert executor.execute_single(lambda trainer: trainer.result()) == by_class[0]
        by_function = executor.run(lambda *a, **k: training().fit(*a, **k), [0.1], {"epochs": 2})
    assert json.loads(Path("report.json").read_text())["ranks"] == 2
    return {"class": by_class, "function": by_function}


def passes_options_and_results(make):
    odd = "a 'b' $(c) \"d\""
    folder = Path(odd).absolute()
    folder.mkdir()
    Path("job.ini").write_text("[fusion]\nthreshold = 3MiB\n[launch]\nssh_port = 2222\nhosts = host1:9\n")
    options = {"config": "job.ini", "settings": {"data.partition": "alternate"}, "working_dir": folder}
    executor = make(2, env={"ONE": odd}, **options)
    executor.start(list, extra_env_vars={"TWO": "2"})
    with executor:
        names = ["HVDSHIM_RANK", "ONE", "TWO", "HVDSHIM_DATA_PARTITION", "HVDSHIM_FUSION_THRESHOLD"]
        seen = executor.run(variables, [*names, "OMP_NUM_THREADS"])
        assert seen == [[number, odd, "2", "alternate", "3MiB", "1"] for number in "01"], seen
        assert executor.run(lambda data: data[rank() :: 2], [b"ab" * 2**22]) == [b"a" * 2**22, b"b" * 2**22]

        executor.execute_single(lambda state: state.append(1))
        with raises(WorkerError, "rank 1 ", "ZeroDivisionError") as caught:
            executor.run(lambda: 1 / (1 - rank()))
        assert caught[0].rank == 1 and "1 / (1 - rank())" in caught[0].traceback
        assert isinstance(caught[0].__cause__, ZeroDivisionError)
        with raises(WorkerError, "cannot pickle"):
            executor.run(socket.socket)
        assert executor.execute(len) == [1, 1]

        waiting = executor.run_command_remote(
            ["sh", "-c", 'until test -e /dev/shm/go; do sleep 0.05; done; echo "$0" >out; echo said$?', odd]
        )
        assert not waiting.done()
        Path("/dev/shm/go").touch()
        assert waiting.result() is None and (folder / "out").read_text() == odd + "\n"
        with raises(JobError, "status is 3", "broken") as caught:
            executor.run_command(["sh", "-c", "echo broken >&2; exit 3"])
        assert caught[0].status == 3


def survives_a_dead_worker(make):
    executor = make(2)
    executor.start(list)
    with executor:
        with raises(WorkerError, "rank 0 ", "has died") as caught:
            executor.run(lambda: time.sleep(987) if rank() else os.kill(os.getpid(), signal.SIGKILL))
        assert (caught[0].rank, caught[0].status) == (0, 137)
        with raises(JobError, "objects were lost"):
            executor.execute(len)
        assert executor.run(rank) == [0, 1]


def stops_ranks_that_wait_for_a_failed_one(make):
    def fail_in_second_epoch():
        trainer = training().Trainer(0.1)
        trainer.epoch()
        if rank():
            raise KeyError("no such shard")
        trainer.epoch()

    with make(2) as executor, raises(WorkerError, "rank 1 ", "no such shard", "fail_in_second_epoch"):
        executor.run(fail_in_second_epoch)


def reports_different_weights_at_shutdown(make):
    executor = make(2)
    executor.start(lambda: training().Trainer(0.1))
    executor.execute(lambda trainer: trainer.epoch())
    executor.execute(lambda trainer: trainer.model[1].bias.data.add_(rank()).tolist())
    with raises(JobError, "different weights"):
        executor.shutdown()


def start_sleepers(executor):
    """Each rank leaves a detached process too."""
    future = executor.run_command_remote(["sh", "-c", "setsid sleep 9871 & exec sleep 9870"])

    def sleepers():
        return [pid for pid, line in processes.of_jobs().items() if line.startswith("sleep 987")]

    assert not processes.until_empty(lambda: not future.done() and len(sleepers()) < 4)
    assert not future.done(), future.exception()
    return future, sleepers()


def notices_a_lost_task(make):
    with make(2) as executor:
        future, sleepers = start_sleepers(executor)
        os.kill(processes.task_above(max(sleepers)), signal.SIGKILL)
        with raises(JobError, "was lost"):
            future.result()
        assert not processes.until_empty(processes.of_jobs)
        with raises(JobError, "was lost"):
            executor.run(rank)


def shuts_down_while_busy(make):
    with make(2) as executor:
        future, _ = start_sleepers(executor)
        queued = executor.run_remote(rank)
    for ended in (future, queued):
        with raises(JobError, "was shut down"):
            ended.result(0)


def shuts_down_when_interrupted(make):
    executor = make(2)
    executor.start()
    driver = os.getpid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with raises(KeyboardInterrupt):
        executor.run(lambda: time.sleep(987) if rank() else os.kill(driver, signal.SIGINT))


def says_why_a_task_cannot_start(make):
    executor = make(2)
    occupy = executor._placement.occupy
    executor._placement.occupy = lambda credentials: occupy(credentials._replace(secret="wrong"))
    with raises(JobError, "could not start", "cannot reach the driver", "secret"):
        executor.start()
    assert not processes.until_empty(processes.of_jobs)
    with make(2, working_dir="/no/such") as executor, raises(JobError, "cannot start the job", "/no/such"):
        executor.run(rank)


def keeps_its_secret(make, address="127.0.0.1"):
    class Touch:
        def __reduce__(self):
            return open, ("unpickled", "w")

    with make(2) as executor:
        executor.run(rank)
        executor.run_command(["sh", "-c", "echo $_HVDSHIM_CREDENTIALS >credentials"])
        host, port, secret = Path("credentials").read_text().split()
        assert not [line for line in processes.command_lines().values() if secret in line]
        listening = subprocess.check_output(["ss", "-Hltn", f"sport = {port}"], text=True)
        assert host == address and listening.split()[3::5] == [f"{address}:{port}"], listening
        with socket.create_connection((host, int(port)), 60) as caller, contextlib.suppress(ConnectionError):
            message = pickle.dumps(("agent", Touch()))
            caller.sendall(2 * (struct.pack("!i", len(message)) + message))
            while caller.recv(4096):
                pass
        assert not Path("unpickled").exists()
        with socket.create_connection((host, int(port)), 60):  # a silent caller holds up no other
            start = time.monotonic()
            connect(Credentials(host, int(port), secret)).close()
            assert time.monotonic() - start < HANDSHAKE_SECONDS / 2
        assert executor.run(rank) == [0, 1]


def accelerates(make):
    def total():
        sys.path.append(os.environ["MPI4PY"])
        from array import array

        from mpi4py import MPI

        values = array("d", [MPI.COMM_WORLD.rank + 1] * 1024)
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
        return MPI.COMM_WORLD.rank, values[-1]

    with make(2, mode="accelerate") as executor:
        assert executor.run(total) == [(0, 3), (1, 3)]
    assert json.loads(Path("report.json").read_text())["routed"] == 1


def refuses_mistakes(make):
    Path("bad.ini").write_text("[fusion]\ntreshold = 1\n")
    for text, options in (
        ("bad.ini:2: unknown key", {"config": "bad.ini"}),
        ("did you mean HVDSHIM_DATA_PARTITION", {"settings": {"data.partiton": "off"}}),
        ("mode must be", {"mode": "fast"}),
        ("as mode=", {"settings": {"job.mode": "accelerate"}}),
    ):
        with raises(ValueError, text):
            make(2, **options).start()
    with raises(ValueError, "whole number"):
        make(0)
    with raises(RuntimeError, "start()"):
        make(2).run(rank)
    with raises(ValueError, "list of words"):
        make(2).run_command("python train.py")


def times_out(make):
    """The scenarios after it need all the CPUs, so they show that nothing stays reserved."""
    too_many = os.cpu_count() + 1
    with raises(PlacementTimeout, "within 0.5 s", f"for {too_many} "):
        make(too_many, placement_timeout=0.5).start()


def dies_as_the_driver(make):
    executor = make(2)
    executor.start()
    executor.run(rank)
    start_sleepers(executor)
    os.kill(os.getpid(), signal.SIGKILL)


def notices_a_silent_host(make):
    """It takes the minute of TCP's keepalive, or less if the cluster notices first."""
    with make(2) as executor:
        future, _ = start_sleepers(executor)
        subprocess.run(["ip", "link", "set", "to-host1", "down"], check=True)
        with raises(JobError):
            future.result()
    assert not processes.until_empty(processes.of_jobs)
