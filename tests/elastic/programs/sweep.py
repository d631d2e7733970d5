"""Runs a command among test hosts, and then writes down what it has left: processes and temporary files."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def left():
    found = [path.name for path in Path(tempfile.gettempdir()).glob("*hvdshim*")]
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(folder.name) not in (1, os.getpid()) and (command := (folder / "cmdline").read_text()):
                found.append(command.replace("\0", " ")[:200])
    return found


with open("shared/err", "w") as errors:  # for programs that wait for a message
    launcher = subprocess.Popen(sys.argv[1:], stderr=errors)
Path("shared/launcher").write_text(str(launcher.pid))
try:
    status = launcher.wait(200)
except subprocess.TimeoutExpired:
    sys.exit(Path("shared/err").read_text(errors="replace") + "\n".join(["timed out, with:", *left()]))
deadline = time.monotonic() + 20
while left() and time.monotonic() < deadline:
    time.sleep(0.05)
sys.stderr.write(Path("shared/err").read_text(errors="replace"))
Path("shared/left").write_text("\n".join(left()))
sys.exit(status if status >= 0 else 128 - status)
