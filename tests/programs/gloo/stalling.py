"""Under mpirun: the last rank gets stuck, cuts its test host off from host1, or gives another operation."""

import os
import sys
import time

import torch
from torch import distributed

rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
distributed.init_process_group("gloo", f"file://{os.environ['STORE']}", rank=rank, world_size=size)
how = sys.argv[1] if rank == size - 1 else ""


def load_for_ever():
    time.sleep(1000)


# PyTorch aborts if one of its threads frees a tensor while Python is ending.
values = torch.ones(7)
for _ in range(3):
    distributed.all_reduce(values)
if how in ("stuck", "barrier", "broadcast"):
    load_for_ever()
if sys.argv[1] == "barrier":
    distributed.barrier()
if sys.argv[1] == "broadcast":
    distributed.broadcast(values, size - 1)
if how == "cut":
    time.sleep(1)
    os.system("ip route add blackhole 10.77.0.1")
if how == "slow":
    time.sleep(0.5)
distributed.all_reduce(values, distributed.ReduceOp.MAX if how == "op" else distributed.ReduceOp.SUM)
distributed.destroy_process_group()
print("finished")
