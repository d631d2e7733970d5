"""Forks three ranks for each fault in turn, and prints what their allreduce raises. It reaps no rank until
all have reported."""

import contextlib
import datetime
import json
import multiprocessing
import os
import signal
import sys

import torch
from torch import distributed as dist

LONG = 3 << 20


def run(fault, rank, outcomes, released):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/{fault}", datetime.timedelta(seconds=300), 3, rank)
    group = dist.new_group(timeout=datetime.timedelta(seconds=4 if fault == "stuck" else 300))
    if fault != "killed_at_once":
        dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()
    if rank == 2 and fault.startswith("killed"):
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2 and fault == "leaves":
        dist.destroy_process_group()
        del group
    if rank == 2 and fault == "times_out_elsewhere":
        with contextlib.suppress(RuntimeError):
            dist.irecv(torch.ones(1), 0, group).wait(datetime.timedelta(seconds=0.5))
    if rank == 2 and fault in ("stuck", "leaves", "times_out_elsewhere"):
        released.wait()
        return
    errors = []
    tensor = torch.ones(LONG + (fault == "count" and rank == 2))
    for call in (dist.all_reduce, dist.all_reduce, lambda tensor, group: dist.barrier(group)):
        try:
            call(tensor, group=group)
        except RuntimeError as error:
            errors.append(str(error))
    outcomes.put(errors)
    del group
    dist.destroy_process_group()


forking, found = multiprocessing.get_context("fork"), {}
for fault in sys.argv[1:]:
    outcomes, released = forking.SimpleQueue(), forking.Event()
    ranks = [forking.Process(target=run, args=(fault, rank, outcomes, released)) for rank in range(3)]
    for process in ranks:
        process.start()
    found[fault] = [outcomes.get() for _ in range(3 if fault == "count" else 2)]
    released.set()
    for process in ranks:
        process.join()
print(json.dumps(found))
