"""A rank for peers.py. Each order is a size in bytes, and the answer is the mean time of all_reduce."""

from __future__ import annotations

import functools
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, distributed
from turns import serve

BYTES_IN_A_TURN = 16 << 20


@functools.lru_cache(maxsize=1)
def buffer(size: int) -> Tensor:
    return torch.empty(size // 4)


def measure(order: str) -> str:
    tensor, calls = buffer(int(order)), min(max(BYTES_IN_A_TURN // int(order), 1), 20)
    tensor.fill_(distributed.get_rank() + 1)
    distributed.all_reduce(tensor)  # brings the ranks together
    start = time.perf_counter()
    for _ in range(calls):
        distributed.all_reduce(tensor)
    seconds = (time.perf_counter() - start) / calls
    return f"{seconds} {bool((tensor == 3.0 * 2**calls).all())}"


if __name__ == "__main__":
    distributed.init_process_group("gloo", f"file://{sys.argv[1]}/store", world_size=2, rank=int(sys.argv[2]))
    serve(Path(sys.argv[1]), distributed.get_rank(), measure)
    distributed.destroy_process_group()
