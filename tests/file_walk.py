"""Notes the outcomes of seeded random file operations: file_walk.py SEED STEPS RESULTS [LATE_RANK]"""

import json
import os
import random
import shutil
import stat
import sys
import time
from pathlib import Path

chooser, rank = random.Random(int(sys.argv[1])), os.environ.get("HVDSHIM_RANK", "0")
top, outcomes = os.getcwd(), []


def path():
    outcomes.append("/".join(chooser.choice("abcd") for _ in range(chooser.choice([1, 1, 2, 2, 3]))))
    return outcomes[-1]


def write(name, mode):
    with open(name, mode) as file:
        for _ in range(3):
            file.write(f"{chooser.getstate()[1][-1]} ")
            file.flush()


def status(name):
    found = os.lstat(name)
    return stat.S_IFMT(found.st_mode), 0 if stat.S_ISDIR(found.st_mode) else found.st_size


def visit(name):
    os.chdir(name)
    try:
        return os.path.relpath(os.getcwd(), top), sorted(os.listdir()), os.path.exists("../a")
    finally:
        os.chdir(top)


def tree():
    return sorted(
        (folder, sorted(folders), sorted(files))
        for folder, folders, files in os.walk(".")
        if folder != "./results"
    )


OPERATIONS = [
    *(lambda mode=mode: write(path(), mode) for mode in ("w", "a", "x", "r+")),
    *[lambda: os.mkdir(path())] * 3,
    *[lambda: os.rename(path(), path())] * 3,
    lambda: Path(path()).read_text(),
    lambda: Path(path()).read_text(),
    lambda: os.rmdir(path()),
    lambda: os.remove(path()),
    lambda: os.truncate(path(), 2),
    lambda: os.symlink(path(), path()),
    lambda: os.readlink(path()),
    lambda: shutil.rmtree(path()) if chooser.random() < 0.3 else None,
    lambda: shutil.copyfile(path(), path()),
    lambda: sorted(os.listdir(path())),
    lambda: status(path()),
    lambda: visit(path()),
    tree,
]

if sys.argv[4:] == [rank]:
    time.sleep(0.3)
for _ in range(int(sys.argv[2])):
    try:
        outcomes.append(chooser.randrange(len(OPERATIONS)))
        outcomes.append(OPERATIONS[outcomes[-1]]())
    except OSError:
        outcomes.append("failed")
Path(sys.argv[3], f"{rank}.json").write_text(json.dumps([*outcomes, tree()]))
