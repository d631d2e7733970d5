"""Outside the job, it does what walk.py requests, and keeps changing live/, until its input ends."""

import contextlib
import itertools
import json
import os
import select
import sys
from pathlib import Path


def replace(name, text):
    Path("requests/replacement").write_text(text)
    os.rename("requests/replacement", name)


def append(name, text):
    with open(name, "a") as file:
        file.write(text)


OPERATIONS = {
    "write": lambda name, text: Path(name).write_text(text),
    "append": append,
    "replace": replace,
    "mkdir": os.mkdir,
    "remove": os.remove,
    "rename": os.rename,
}

for folder in ("requests", "live"):
    os.makedirs(folder, exist_ok=True)
replace("live/count", "0")
print("ready", flush=True)
for count in itertools.count():
    if select.select([sys.stdin], [], [], 0.001)[0]:
        break
    if count % 10 == 0:
        replace("live/count", str(count))
        (Path.unlink if os.path.exists("live/flag") else Path.touch)(Path("live/flag"))
    for request in Path("requests").glob("*.json"):
        operation, *arguments = json.loads(request.read_text())
        with contextlib.suppress(OSError):
            OPERATIONS[operation](*arguments)
        request.rename(request.with_suffix(".done"))
