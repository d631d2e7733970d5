"""Starts a job of three ranks, acts once all are ready, and prints what came of it as JSON.

drive_launcher.py SIGNAL|SIGNAL-group|terminal COMMAND...
"""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

action, command = sys.argv[1], sys.argv[2:]
MARK = f"DRIVEN_BY={os.getpid()}"
env = {**os.environ, "DRIVEN_BY": str(os.getpid())}


def processes():
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name = (folder / "comm").read_text().strip()
            is_daemon = os.getppid() == 1 and name in ("orted", "prted")  # among test hosts
            if is_daemon or MARK.encode() in (folder / "environ").read_bytes().split(b"\0"):
                found.append(name)
    return found


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def all_ready():
    return len(list(Path("results").glob("ready-*"))) == 3


def read_until(terminal, text):
    out = b""
    with contextlib.suppress(OSError):
        while text not in out:
            out += os.read(terminal, 1024)
    return out


if action == "terminal":
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execve(command[0], command, env)
    out = read_until(terminal, b"name? ")
    os.write(terminal, b"you\n")
    out += read_until(terminal, b"hello you")
    wait_for(all_ready)
    wait_for(lambda: processes().count("sleep") == 3)
    os.write(terminal, b"\003")
    out += read_until(terminal, b"\0")
    seen = {"status": os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), "out": out.decode()}
else:
    for number in (signal.SIGINT, signal.SIGHUP):  # a test run in the background ignores them
        signal.signal(number, signal.SIG_DFL)
    with tempfile.TemporaryFile("w+") as err:
        launcher = subprocess.Popen(command, env=env, stdout=err, stderr=err, start_new_session=True)
        wait_for(all_ready)
        seen = {"most": len(processes())}
        name, _, group = action.partition("-")
        (os.killpg if group else os.kill)(launcher.pid, getattr(signal, f"SIG{name}"))
        seen["status"] = launcher.wait(60)
        err.seek(0)
        seen["err"] = err.read()
wait_for(lambda: not processes())
files = [path.name for path in Path(tempfile.gettempdir()).glob("*hvdshim*")]
print(json.dumps({**seen, "left": processes(), "files": files}))
