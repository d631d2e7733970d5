"""Allreduces whose buffers are on a GPU on some ranks, and on the host on others."""

import ctypes
import itertools

import cuda_api
import driver
from mpi4py import MPI

world = MPI.COMM_WORLD
cuda_api.use_device(world.rank)


def buffer(on_gpu, values):
    """What MPI is given, and a function that reads it."""
    if not on_gpu:
        host = (ctypes.c_float * len(values))(*values)
        return [host, MPI.FLOAT], lambda: list(host)
    # The write is still queued on the default stream, as in PyTorch's MPI backend.
    array = driver.Array(len(values), cuda_api.F32, None).write(values)
    return [MPI.buffer.fromaddress(array.address, array.bytes), MPI.FLOAT], array.read


requests, pending = [], []
for count, pattern, blocking in itertools.product((3, 40000, 5000), range(6), (True, False)):
    place = (pattern + world.rank) % 6
    given, read_given = buffer(place & 1, [float(index % 7 + world.rank) for index in range(count)])
    output, read = buffer(place & 2, [-1.0] * count) if place < 4 else (given, read_given)
    arguments = (given if place < 4 else MPI.IN_PLACE, output)
    if blocking:
        world.Allreduce(*arguments)
    else:
        requests.append(world.Iallreduce(*arguments))
    pending.append((read, count, arguments))
MPI.Request.Waitall(requests)
for read, count, _ in pending:
    assert read() == [world.size * (index % 7) + sum(range(world.size)) for index in range(count)]
