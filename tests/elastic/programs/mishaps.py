"""What befalls a test program. Each entry of $MISHAPS happens once in the whole job:

PLACE:RANK:kill | term | term=PIDS | hosts=a,b | sh=COMMAND | pause (waits until one is wanted)
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

RANK = int(os.environ.get("HVDSHIM_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", 0))
SIZE = int(os.environ.get("HVDSHIM_SIZE") or os.environ.get("OMPI_COMM_WORLD_SIZE", 1))
PLANNED = [entry.split(":", 2) for entry in os.environ.get("MISHAPS", "").split(";") if entry]


def await_pause():
    """These programs would end before the launcher had looked at its hosts."""
    with open(os.environ["_HVDSHIM_CONTROL_PAGE"], "rb", buffering=0) as page:
        while not os.pread(page.fileno(), 1, 0)[0]:
            time.sleep(0.01)


def reach(place):
    """Also notes each step that rank 0 takes, and with how many ranks."""
    if not RANK:
        with open("shared/steps", "a") as steps:
            print(place, SIZE, file=steps)
    for index, (where, rank, what) in enumerate(PLANNED):
        mark = Path(f"shared/mishap{index}")
        if (where, int(rank)) != (place, RANK) or mark.exists():
            continue
        mark.touch()
        kind, _, detail = what.partition("=")
        if kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif kind == "sh":
            subprocess.run(detail, shell=True, check=True)
        elif kind == "hosts":
            Path("shared/next").write_text(detail.replace(",", "\n"))
            os.replace("shared/next", "shared/hosts")
        elif kind == "term":
            subprocess.run(f"kill {detail or os.getpid()}", shell=True, check=True)
        if kind in ("hosts", "term", "pause"):
            await_pause()


def record(**values):
    Path(f"results/{RANK}.json").write_text(json.dumps({"values": values}, default=lambda one: one.tolist()))
