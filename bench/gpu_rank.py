"""A rank for gpu_suite.py. Each order is "TENSORSxBYTES", and the answer is the time of such a group."""

from __future__ import annotations

import functools
import os
import struct
import sys
import time
from pathlib import Path

import cuda_api
from cuda_api import AVERAGE, F32, cu, download, made, nccl, upload
from turns import serve

GROUPS = 10


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    cuda_api.use_device(rank % cuda_api.device_count())
    comm = made(nccl.CommInitRank, 2, cuda_api.shared_id(rank, str(folder / "world")), rank)
    stream = cuda_api.new_stream()

    @functools.cache
    def tensors(count: int, size: int) -> list[tuple[int, int]]:
        values = struct.pack("f", 2 * rank + 1) * (size // 4)
        return [(upload(values, stream), upload(bytes(size), stream)) for _ in range(count)]

    def run(groups: int, count: int, size: int) -> float:
        begin = time.perf_counter()
        for _ in range(groups):
            nccl.GroupStart()
            for given, result in tensors(count, size):
                nccl.AllReduce(given, result, size // 4, F32, AVERAGE, comm, stream)
            nccl.GroupEnd()
        cu.StreamSynchronize(stream)
        return (time.perf_counter() - begin) / groups

    def measure(order: str) -> str:
        count, size = map(int, order.split("x"))
        run(1, count, size)  # brings the ranks together
        seconds, expected = run(GROUPS, count, size), struct.pack("f", 2) * (size // 4)
        right = all(download(result, size, stream) == expected for _, result in tensors(count, size))
        return f"{seconds} {right}"

    serve(folder, rank, measure)
    nccl.CommDestroy(comm)


if __name__ == "__main__":
    main()
