"""Saves a checkpoint, and is killed in the middle of saving the next one. Run again, it prints which it
finds.

torn.py torch | opened | legacy | .keras | .h5 | .weights.h5"""

import os
import signal
import sys
from pathlib import Path

way = sys.argv[1]


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


if way.startswith("."):
    import keras

    path = Path("saved/last" + way)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])

    def save(number):
        model.weights[1].assign([number])
        if number == 2:
            keras.src.saving.saving_lib._save_state = (
                keras.src.legacy.saving.legacy_h5_format.save_weights_to_hdf5_group
            ) = die
        (model.save_weights if "weights" in way else model.save)(path)

    def load():
        model.load_weights(path)
        return int(model.weights[1].numpy()[0])
else:
    import torch

    path = Path("saved/last.pt")

    class Fatal:
        __reduce__ = die

    def save(number):
        content = [torch.full([1000], number), Fatal() if number == 2 else None]
        if way == "opened":
            with open(path, "wb") as file:
                torch.save(content, file)
        else:
            torch.save(content, path, _use_new_zipfile_serialization=way != "legacy")

    def load():
        return int(torch.load(path)[0][0])


if path.exists():
    print("found", load(), oct(path.stat().st_mode)[-3:], *os.listdir("saved"))
else:
    path.parent.mkdir()
    save(0)
    path.chmod(0o640)
    save(1)
    save(2)
