"""Two ranks sum in a group whose store has only what Gloo needs, and then in one that rounds upward."""

import ctypes
import os
import platform
import time
from pathlib import Path

import torch
from torch import distributed as dist

FE_UPWARD = 0x800 if platform.machine() == "x86_64" else 0x400000


class FolderStore(dist.Store):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        folder.mkdir(exist_ok=True)

    def path(self, key):
        return self.folder / key.encode().hex()

    def set(self, key, value):
        draft = self.folder / f"draft{os.getpid()}"
        draft.write_bytes(value)
        draft.rename(self.path(key))

    def get(self, key):
        self.wait([key])
        return self.path(key).read_bytes()

    def wait(self, keys, timeout=None):
        while not all(self.path(key).exists() for key in keys):
            time.sleep(0.01)


def show_sum(store, values):
    group = dist.ProcessGroupGloo(store, rank, 2)
    group.allreduce([values]).wait()
    if rank == 0:
        print(values.tolist(), flush=True)
    group.barrier().wait()


name = f"store{os.getpid()}"
child = os.fork()
rank = 0 if child else 1
first, second = (torch.tensor([value], dtype=torch.float64) for value in (rank + 1, 1e-30 if rank else 1))
plain = FolderStore(Path(name))
show_sum(plain, first)
ctypes.CDLL("libm.so.6").fesetround(FE_UPWARD)  # the group's threads inherit it
show_sum(dist.FileStore(f"{name}.file", 2), second)
if child:
    assert os.waitpid(child, 0)[1] == 0
