"""Looking at processes. scripts/testhosts has a process table of its own, so all of them are the test's."""

import contextlib
import os
import time
from pathlib import Path


def command_lines():
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if line := Path("/proc", name, "cmdline").read_text().replace("\0", " "):
                found[int(name)] = line
    return found


def of_jobs():
    marks = ("_entry.py", "build/hvdshim ", "mpirun", "orted", "sleep 987")
    return {pid: line for pid, line in command_lines().items() if any(mark in line for mark in marks)}


def ancestors(pid):
    while pid := int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]):
        yield pid


def task_above(pid):
    """The cluster's process, which started the agent."""
    chain, lines = list(ancestors(pid)), command_lines()
    return chain[max(i for i, one in enumerate(chain) if "_entry.py agent" in lines[one]) + 1]


def until_empty(look, seconds=60):
    deadline = time.monotonic() + seconds
    while (left := look()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left
