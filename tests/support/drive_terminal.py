"""Runs a command on a terminal, answers its prompts, and prints what came of it as JSON.

drive_terminal.py '[[PROMPT, SECONDS TO THINK, KEYS], ...]' COMMAND...
"""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import time

dialogue, command = json.loads(sys.argv[1]), sys.argv[2:]
keyboard, terminal = pty.openpty()
mode = termios.tcgetattr(terminal)
job = subprocess.Popen(["setsid", "--ctty", *command], stdin=terminal, stdout=terminal, stderr=terminal)
out, seen = b"", 0


def has_output(patience):
    global out
    is_ready = select.select([keyboard], [], [], patience)[0]
    out += os.read(keyboard, 65536) if is_ready else b""
    return is_ready


for prompt, pause, keys in dialogue:
    while prompt.encode() not in out[seen:] and (has_output(0.1) or job.poll() is None):
        pass
    seen = len(out)
    time.sleep(pause)
    os.write(keyboard, keys.encode())
while job.poll() is None:
    has_output(0.1)
while has_output(0.1):
    pass
unread = os.read(terminal, 4096) if select.select([terminal], [], [], 0)[0] else b""
is_restored = termios.tcgetattr(terminal) == mode
print(
    json.dumps(
        {"status": job.returncode, "out": out.decode(), "unread": unread.decode(), "restored": is_restored}
    )
)
