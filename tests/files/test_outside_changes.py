"""Every rank sees what rank 0 saw at the same point, whatever happens to the files from outside the job."""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest
from conftest import ROOT, thorough
from ranks import OLDEST, distribute, installed

PRELUDE = """
import fcntl, json, os, subprocess, sys, threading, time
rank = int(os.environ.get("HVDSHIM_RANK", 0))
def lag():
    time.sleep(0.2 * (rank == int(sys.argv[1])))
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def ready(name="ready"):
    open(name, "w").close()
def report(seen):
    with open(f"results/{rank}.json", "w") as file:
        json.dump(seen, file)
"""

either_late = pytest.mark.parametrize("late", [0, 1])


class Job:
    def __init__(self, workplace, process):
        self.folder, self.process = workplace.folder, process

    def wait_for(self, name="ready"):
        deadline = time.monotonic() + 120
        while not (self.folder / name).exists():
            assert self.process.poll() is None and time.monotonic() < deadline
            time.sleep(0.002)

    def replace(self, name, text):
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").rename(self.folder / name)

    def seen(self):
        """What all ranks report."""
        errors = self.process.communicate(timeout=120)[1]
        assert self.process.returncode == 0 and "hvdshim" not in errors, errors
        results = [json.loads(path.read_text()) for path in (self.folder / "results").iterdir()]
        assert results == results[:1] * 3
        return results[0]


@contextlib.contextmanager
def running(workplace, *command):
    words = [str(word) for word in (*distribute(3), *command)]
    with subprocess.Popen(
        words, cwd=workplace.folder, env=workplace.env, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield Job(workplace, process)
        finally:
            process.terminate()


def script(workplace, text, *arguments):
    return running(workplace, sys.executable, "-S", "-c", PRELUDE + text, *arguments)


def seen_by(workplace, text, *arguments):
    with script(workplace, text, *arguments) as job:
        return job.seen()


@either_late
def test_training_follows_new_labels_and_a_stop_file(workplace, late):
    """The run is then repeated in one process, with the changes at the epochs where the job saw them."""
    program = [installed(OLDEST), ROOT / "tests/files/programs/follower.py"]
    with running(workplace, *program, late) as job:
        job.wait_for("out/epoch-2")
        job.replace("out/shift", "1")
        job.wait_for("out/shifted")
        (job.folder / "out/STOP").touch()
        seen = job.seen()
    assert json.loads((job.folder / "report.json").read_text())["divided_passes"] > 0
    assert seen["shifts"][:2] == [0, 0] and seen["shifts"][-1] == 1
    alone = workplace.collect([*program, "replay", *seen["shifts"]]).results[0]
    assert seen["weights"] == pytest.approx(alone["weights"], abs=1e-9)


@either_late
def test_waiting_for_a_delivery_into_a_new_folder(workplace, late):
    text = """
lag(); os.mkdir("incoming"); ready(); wait_for("incoming/DONE")
report([sorted(os.listdir("incoming")), open("incoming/data").read()])"""
    with script(workplace, text, late) as job:
        job.wait_for()
        job.replace("incoming/data", "fresh")
        job.replace("incoming/DONE", "")
        assert job.seen() == [["DONE", "data"], "fresh"]


def test_a_file_that_is_replaced_or_grows_all_the_time(workplace):
    workplace.write("count", "0")
    text = """
counts, lines, log = [], [], open("log")
ready()
while len(set(counts)) < 100:
    counts.append(open("count").read())
    lines.append(log.read().count("x"))
report([counts, lines])"""
    with open(workplace.folder / "log", "wb", buffering=0) as log, script(workplace, text) as job:
        job.wait_for()
        for count in range(100_000):
            if job.process.poll() is not None:
                break
            job.replace("count", str(count))
            log.write(b"x")
            time.sleep(0.005)
        assert sum(job.seen()[1]) > 90


@either_late
@pytest.mark.parametrize("thread", ["main", "other"])
def test_listings_have_the_file_systems_order(workplace, late, thread):
    """Scratch lies on another kind of file system, which has another order."""
    text = """
def unpack():
    lag()
    for number in range(20):
        os.makedirs(f"data/class{number}")
    report(os.listdir("data"))
unpack() if sys.argv[2] == "main" else threading.Thread(target=unpack).start()"""
    workplace.env["HVDSHIM_FILES_SCRATCH_DIR"] = "/dev/shm"
    assert seen_by(workplace, text, late, thread) == os.listdir(workplace.folder / "data")


@either_late
@pytest.mark.parametrize("how", ["open", "shm_open"])
def test_nobody_finds_a_half_written_file_in_shared_memory(workplace, late, how):
    path = Path("/dev/shm", f"test-{uuid.uuid4()}")
    text = """
import _posixshmem
path = sys.argv[2]
def open_it(flags):
    return os.open(path, flags) if sys.argv[3] == "open" else _posixshmem.shm_open(path[8:], flags, 0o600)
lag()
try:
    os.close(open_it(os.O_RDONLY))
except FileNotFoundError:
    with open(open_it(os.O_WRONLY | os.O_CREAT | os.O_EXCL), "w", buffering=1) as file:
        for number in range(40):
            print(number, file=file)
            time.sleep(0.01)
report(len(open(open_it(os.O_RDONLY)).readlines()))"""
    try:
        assert seen_by(workplace, text, late, path, how) == len(path.read_text().split()) == 40
    finally:
        path.unlink(missing_ok=True)


@either_late
def test_writing_and_locking_a_file_that_the_script_is_reading(workplace, late):
    workplace.write("file", "old")
    text = """
reader = open("file")
fcntl.lockf(reader, fcntl.LOCK_SH); fcntl.lockf(reader, fcntl.LOCK_UN)
lag()
with open("file", "a") as writer:
    fcntl.lockf(writer, fcntl.LOCK_EX | fcntl.LOCK_NB)
    writer.write(" new")
report(reader.read())"""
    assert seen_by(workplace, text, late) == "old new"


def test_a_lock_that_is_held_outside(workplace):
    """The file is open before the lock is free, and changes meanwhile."""
    workplace.write("counter", "1")
    text = """
with open("counter", "r+") as file:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        ready()
        fcntl.flock(file, fcntl.LOCK_EX)
    report(file.read())"""
    with open(workplace.folder / "counter", "r+") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with script(workplace, text) as job:
            job.wait_for()
            held.write("2")
            held.close()
            assert job.seen() == "2"


def test_a_database_that_others_write_too(workplace):
    import sqlite3

    text = """
import sqlite3
base = sqlite3.connect("trials.db", isolation_level=None)
base.execute("create table trials (name)")
base.execute("insert into trials values ('first')")
ready(); wait_for("go")
base.execute("insert into trials values ('last')")
report([name for name, in base.execute("select name from trials")])"""
    with script(workplace, text) as job:
        job.wait_for()
        with contextlib.closing(sqlite3.connect(job.folder / "trials.db", isolation_level=None)) as base:
            base.execute("insert into trials values ('outside')")
        job.replace("go", "")
        assert job.seen() == ["first", "outside", "last"]


def test_a_pipe_to_the_outside_gets_one_copy(workplace):
    os.mkfifo(workplace.folder / "pipe")
    reader = os.open(workplace.folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    seen_by(workplace, "report(open('pipe', 'w').write('once'))")
    assert os.read(reader, 100) == b"once"
    os.close(reader)


def test_a_pipe_from_the_outside_stops_the_job(workplace):
    os.mkfifo(workplace.folder / "pipe")
    writer = os.open(workplace.folder / "pipe", os.O_RDWR)
    os.write(writer, b"data")
    outcome = workplace.run(*distribute(2), "head", "-c1", "pipe", ok=False)
    os.close(writer)
    assert "pipe is a pipe from outside the job" in outcome.err


def test_a_rank_that_keeps_the_others_waiting_is_named(workplace):
    text = """
if rank == 2:
    time.sleep(4)
os.mkdir("late")
report(os.listdir("late"))"""
    command = [*distribute(3), sys.executable, "-S", "-c", PRELUDE + text]
    outcome = workplace.collect(command, env={"HVDSHIM_STALL_WARN_AFTER": "1s"})
    assert "rank 2 has not come to the use of late in " in outcome.err
    assert outcome.results == [[]] * 3


def test_a_setting_that_is_rewritten_in_place(workplace):
    workplace.write("rate", "0")
    text = """
rates = []
ready()
while len(set(rates)) < 200:
    rates.append(open("rate").read())
report(rates)"""
    with script(workplace, text) as job:
        job.wait_for()
        for count in range(100_000):
            if job.process.poll() is not None:
                break
            (job.folder / "rate").write_text(str(count))
            time.sleep(0.002)
        assert len(set(job.seen())) == 200


@either_late
def test_a_mapping_follows_the_scripts_writes(workplace, late):
    text = """
import mmap
with open("file", "w") as writer:
    writer.write("abc"); writer.flush()
    with open("file") as reader:
        mapped = mmap.mmap(reader.fileno(), 0, prot=mmap.PROT_READ)
with open("file", "r+") as writer:
    lag(); before = mapped[:].decode(); writer.write("xyz")
report([before, mapped[:].decode()])"""
    assert seen_by(workplace, text, late) == ["abc", "xyz"]


@either_late
def test_a_thread_lists_a_folder_that_has_another_name_on_each_rank(workplace, late):
    text = """
def work():
    lag(); os.mkdir(name := f"job-{os.getpid()}")
    for entry in "abc":
        ready(f"{name}/{entry}")
    report(subprocess.check_output(["ls", name], text=True))
threading.Thread(target=work).start()"""
    assert seen_by(workplace, text, late) == "a\nb\nc\n"


@pytest.mark.parametrize("workers", thorough([0, 2], 2))
def test_a_data_set_fills_its_whole_cache(workplace, workers):
    """The first batches are in the cache already, so ranks have begun to load only their own samples."""
    text = """
import torch
os.mkdir("cache")
class Cached(torch.utils.data.Dataset):
    def __len__(self):
        return 90
    def __getitem__(self, index):
        if not os.path.exists(f"cache/{index}"):
            torch.save(torch.ones(4) * index, f"cache/{index}")
            print(index, file=open("log", "a"))
        return torch.load(f"cache/{index}")
for index in range(48):
    Cached()[index]
model = torch.nn.Linear(4, 1)
for batch in torch.utils.data.DataLoader(Cached(), 6, num_workers=int(sys.argv[1])):
    model(batch).sum().backward()
report([len(os.listdir("cache")), model.weight.grad.sum().item()])"""
    with running(workplace, installed(OLDEST), "-c", PRELUDE + text, workers) as job:
        assert job.seen() == [90, 4 * sum(range(90))]
    assert sorted(map(int, (workplace.folder / "log").read_text().split())) == list(range(90))


def test_a_data_set_logs_every_ranks_samples_once(workplace):
    """It begins when the ranks already load only their own samples. A new file has a batch loaded again."""
    text = """
import csv, logging, os, subprocess, torch
echo = subprocess.Popen("cat", stdin=-1, stdout=-1, text=True, bufsize=1)
logging.basicConfig(filename="log", format="%(message)s")
(console := logging.getLogger("console")).addHandler(logging.StreamHandler())
console.propagate, table = False, open("table", "w")
class Noisy(torch.utils.data.Dataset):
    rows, scale = csv.writer(table), 1
    def __len__(self):
        return 120
    def __getitem__(self, index):
        if index > 40 and index % 17 == 0:
            print(index); logging.warning(index); console.warning("sample %d", index)
            self.rows.writerow([index]) if self.scale == 1 else None
        if self.scale == 1:
            print(index, file=echo.stdin); assert int(echo.stdout.readline()) == index
        if index == 95 and self.scale == 2:
            open("made", "w").close()
        with open(f"results/loads-{os.environ['HVDSHIM_RANK']}", "a") as loads:
            loads.write("x")
        return torch.ones(4) * self.scale
def double(_):
    Noisy.scale = 2
model = torch.nn.Linear(4, 1)
for workers in (0, 1):
    for batch in torch.utils.data.DataLoader(Noisy(), 6, num_workers=workers, worker_init_fn=double):
        model(batch).sum().backward()
table.close()
print(int(model.weight.grad.sum()))"""
    outcome = workplace.run(*distribute(3), installed(OLDEST), "-c", text)
    said = ["51", "68", "85", "102", "119"]
    log, table = ((workplace.folder / name).read_text().split() for name in ("log", "table"))
    *printed, total = outcome.out.split()
    assert (printed[:5], log[:5], table, int(total)) == (said, said, said, 4 * 120 * 3)
    assert sorted(printed[5:]) == sorted(log[5:]) == sorted(said)  # workers read ahead
    assert outcome.err.count("sample 51\n") == 2 and all(f"sample {index}" in outcome.err for index in said)
    assert (workplace.folder / "results/loads-1").stat().st_size < 200  # of 240 samples


def test_a_rank_formats_a_traceback_while_rank_0_is_idle(workplace):
    text = """
import ast, traceback, unicodedata
if rank:
    try:
        json.loads("{")
    except ValueError:
        assert "raise JSONDecodeError" in traceback.format_exc() or "scan_once" in traceback.format_exc()
    report(1)
else:
    while len(os.listdir("/proc/self/cwd/results")) < 2:
        time.sleep(0.01)
    report(1)"""
    assert seen_by(workplace, text) == 1


@pytest.mark.parametrize("reader", ["open(name).read()", "os.read(os.open(name, os.O_RDONLY), 9).decode()"])
def test_one_of_many_files_is_replaced_between_the_ranks(workplace, reader):
    """Python's fstat shows it at once, and without that the first read does."""
    for number in range(302):
        workplace.write(f"data/{number}", "old")
    text = f"""
time.sleep(1.1)  # rank 0 waits for the others at a file that has just changed
for number in range(301):
    open(f"data/{{number}}").read()
name = "data/301"
if rank:
    time.sleep(0.5)
    (waiter := threading.Thread(target=lambda: [ready("results/ready"), wait_for("results/go")])).start()
    waiter.join()
report({reader})"""
    with script(workplace, text) as job:
        job.wait_for("results/ready")
        job.replace("data/301", "new")
        job.replace("results/go", "")
        errors = job.process.communicate(timeout=120)[1]
    if job.process.returncode:
        assert "data/301 was replaced or removed from outside" in errors
    else:  # ten times a second, rank 0 waits for the others
        assert [path.read_text() for path in job.folder.glob("results/*.json")] == ['"new"'] * 3
