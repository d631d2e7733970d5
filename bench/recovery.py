"""For elastic.py: one of three ranks is killed in mid-step. Prints how long it is until a new slice is
trained."""

from __future__ import annotations

import os
import random
import signal
import sys
import threading
import time

import torch
from steps import deep
from torch.utils.data import DataLoader, TensorDataset

BATCH, FATAL_STEP = 192, 5


def main() -> None:
    fate = random.Random(int(sys.argv[1]))
    victim, delay = fate.choice(["1", "2"]), fate.uniform(0, 0.1)
    model, inputs, labels = deep(BATCH * 40)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    killed = 0.0
    for step, (x, y) in enumerate(DataLoader(TensorDataset(inputs, labels), BATCH)):
        if step == FATAL_STEP:  # the ranks have just ended a step together
            killed = time.monotonic() + delay
            if os.environ["HVDSHIM_RANK"] == victim:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        if len(x) == BATCH // 2:
            print(time.monotonic() - killed)
            break


if __name__ == "__main__":
    main()
