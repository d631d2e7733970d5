"""What the other ranks keep privately goes once rank 0 has passed it."""

import os
import sys
import threading

import pytest
from commands import MPIRUN
from conftest import TESTHOSTS
from ranks import distribute, mpirun

MIB = 1 << 20
SAVES = {
    "in place": "write('last.pt')",
    "numbered": "write(f'{epoch}.pt')",
    "under a random name": "fd, name = tempfile.mkstemp(dir='.'); write(fd); os.replace(name, str(epoch))",
    "in a random folder first": "write((d := tempfile.mkdtemp(dir='.')) + '/w'); os.rename(d, f'{epoch}')",
    "by a child": "os.system(f'head -c {len(weights)} /dev/urandom >{epoch}.pt')",
}
PRELUDE = """
import os, shutil, tempfile, threading, time
weights = bytes(2 << 20)
def write(name):
    with open(name, "wb") as file:
        file.write(weights + os.urandom(8))
    return name
"""


def bytes_in(*folders):
    total = 0
    for top in folders:
        for folder, _, names in os.walk(top):
            for name in names:
                try:
                    total += os.lstat(f"{folder}/{name}").st_blocks * 512
                except FileNotFoundError:
                    continue
    return total


def peak_while(workplace, launcher, script):
    """The most that any one rank's scratch folder, or the journal, has held."""
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.0005):
            peak = max([peak, *map(bytes_in, workplace.leftovers())])

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        workplace.run(*launcher, sys.executable, "-S", "-c", PRELUDE + script)
    finally:
        done.set()
        watcher.join()
    assert not workplace.leftovers()
    return peak


@pytest.mark.parametrize("save", SAVES)
def test_a_rank_holds_one_checkpoint_of_a_hundred(workplace, save):
    peak = peak_while(workplace, distribute(3), f"for epoch in range(100):\n {SAVES[save]}")
    assert bytes_in(workplace.folder) >= (2 if save == "in place" else 200) * MIB
    assert 2 * MIB <= peak <= 4.1 * MIB  # a look that takes a while may count one and the next


def test_on_two_hosts_too(workplace):
    workplace.need_namespaces()
    launcher = [
        TESTHOSTS,
        2,
        *mpirun(MPIRUN, "-H", "host1,host2", "-np", 2, files_scratch_dir=workplace.temporary),
    ]
    assert (
        2 * MIB <= peak_while(workplace, launcher, "for epoch in range(30): write(f'{epoch}.pt')") <= 6 * MIB
    )


def test_old_files_are_not_copied_to_be_removed_moved_or_appended_to(workplace):
    for name in ("doomed", "moved", "log"):
        workplace.write(f"{name}/file", "x" * 20 * MIB)
    with open(workplace.folder / "sparse", "wb") as sparse:
        sparse.truncate(20 * MIB)
    script = """
shutil.rmtree("doomed"); os.rename("moved", "away")
with open("log/file", "a") as log, open("sparse", "r+"):
    log.write("more"); time.sleep(0.1)"""
    assert peak_while(workplace, distribute(3), script) < 4 * MIB
    assert (workplace.folder / "log/file").stat().st_size == 20 * MIB + 4


def test_what_other_threads_have_changed_is_cleared_away(workplace):
    workplace.write("old/file", "x" * 20 * MIB)
    script = """
def tidy():
    shutil.rmtree("old"); os.mkdir("saved")
    for epoch in range(10):
        write(f"saved/{epoch}.pt")
thread = threading.Thread(target=tidy); thread.start(); thread.join()
open("passed", "w").close()
while not os.path.exists("empty"):
    time.sleep(0.01)
assert len(open("saved/9.pt", "rb").read()) == len(weights) + 8"""
    done = threading.Event()

    def release_when_empty():
        while not done.wait(0.01):
            folders = [folder / "root" for folder in workplace.leftovers()]
            if (workplace.folder / "passed").exists() and bytes_in(*folders) < MIB:
                (workplace.folder / "empty").touch()

    watcher = threading.Thread(target=release_when_empty)
    watcher.start()
    try:
        workplace.run(*distribute(3), sys.executable, "-S", "-c", PRELUDE + script, timeout=60)
    finally:
        done.set()
        watcher.join()
