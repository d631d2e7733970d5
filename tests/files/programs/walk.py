"""Notes the outcomes of seeded random file operations: walk.py SEED STEPS RESULTS STATIC_TOOL OPTION...

The options are late=RANK, threads, children and outside. `outside` needs outsider.py to be running.
"""

import json
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

chooser, rank = random.Random(int(sys.argv[1])), os.environ.get("HVDSHIM_RANK", "0")
top, outcomes, glimpses = os.getcwd(), [], []
static_tool, options = sys.argv[4], sys.argv[5:]


def path():
    outcomes.append("/".join(chooser.choice("abcd") for _ in range(chooser.choice([1, 1, 2, 2, 3]))))
    return outcomes[-1]


def text():
    return f"{chooser.getstate()[1][-1]} "


def write(name, mode):
    with open(name, mode) as file:
        for _ in range(3):
            file.write(text())
            file.flush()
        return Path(name).read_text()


def write_under_reader(name):
    with open(name) as reader:
        with open(name, chooser.choice(["w", "a", "r+"])) as file:
            file.write(text())
        return reader.read()


def status(name):
    found = os.lstat(name)
    return stat.S_IFMT(found.st_mode), 0 if stat.S_ISDIR(found.st_mode) else found.st_size


def names(listing):
    return [name for name in listing if len(name) == 1]


def visit(name):
    os.chdir(name)
    try:
        return os.path.relpath(os.getcwd(), top), arranged(names(os.listdir())), os.path.exists("../a")
    finally:
        os.chdir(top)


def tree(name="."):
    entries = arranged(names(os.listdir(name)))
    below = [f"{name}/{entry}" for entry in entries]
    return entries, [tree(entry) for entry in below if stat.S_ISDIR(os.lstat(entry).st_mode)]


def arranged(listing):
    """Other threads get rank 0's order for the folders that the job has filled, which another test checks."""
    return listing if threading.current_thread() is threading.main_thread() else sorted(listing)


def child(*command):
    done = subprocess.run(command, env={}, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    return done.returncode, done.stdout


def ask_outside(*request):
    number = f"{sys.argv[1]}-{len(outcomes)}"
    Path("requests/draft").write_text(json.dumps(request))
    os.rename("requests/draft", f"requests/{number}.json")
    while not os.path.exists(f"requests/{number}.done"):
        time.sleep(0.0005)
    os.remove(f"requests/{number}.done")


def glimpse():
    """These change at any moment, so only the ranks can be compared."""
    glimpses.append([os.path.exists("live/flag"), Path("live/count").read_text(), os.listdir("live")])


def in_thread(operation):
    thread = threading.Thread(target=attempt, args=[operation])
    thread.start()
    thread.join()


def attempt(operation):
    try:
        outcomes.append(operation())
    except OSError:
        outcomes.append("failed")


OWN = [
    *(lambda mode=mode: write(path(), mode) for mode in ("w", "a", "x", "r+")),
    *[lambda: os.mkdir(path())] * 3,
    *[lambda: os.rename(path(), path())] * 3,
    lambda: Path(path()).read_text(),
    lambda: Path(path()).read_text(),
    lambda: write_under_reader(path()),
    lambda: os.rmdir(path()),
    lambda: os.remove(path()),
    lambda: os.truncate(path(), 2),
    lambda: os.symlink(path(), path()),
    lambda: os.readlink(path()),
    lambda: shutil.rmtree(path()) if chooser.random() < 0.3 else None,
    lambda: shutil.copyfile(path(), path()),
    lambda: arranged(os.listdir(path())),
    lambda: status(path()),
    lambda: visit(path()),
    tree,
]
OPTIONAL = {
    "threads": [lambda: in_thread(chooser.choice(OWN))] * 24,
    "children": [
        lambda: child("/bin/mv", "-T", path(), path()),
        lambda: child("/bin/sh", "-c", f"rm -rf {path()}/?; mkdir {path()}; echo {text()} >>{path()}"),
        lambda: child(static_tool, chooser.choice(["w", "a", "wx"]), path(), text()),
        lambda: child(static_tool, chooser.choice(["show", "list", "mkdir", "remove"]), path()),
        lambda: child(static_tool, "rename", path(), path()),
        lambda: child(static_tool, "exec", "/bin/cp", path(), path()),
    ],
    "outside": [
        lambda: ask_outside(chooser.choice(["write", "append", "replace"]), path(), text()),
        lambda: ask_outside(chooser.choice(["mkdir", "remove"]), path()),
        lambda: ask_outside("rename", path(), path()),
        glimpse,
    ],
}
operations = OWN + [operation for option in options for operation in OPTIONAL.get(option, [])]

if f"late={rank}" in options:
    time.sleep(0.3)
for _ in range(int(sys.argv[2])):
    outcomes.append(chooser.randrange(len(operations)))
    attempt(operations[outcomes[-1]])
Path(sys.argv[3], f"{rank}.json").write_text(json.dumps([[*outcomes, tree()], glimpses]))
