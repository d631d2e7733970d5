"""mpi4py loads libmpi late, where only its own extension can see it."""

import sys
from array import array

from mpi4py import MPI

comm = MPI.COMM_WORLD
total = comm.size * (comm.size - 1) // 2
values = array("d", [comm.rank + i for i in range(50_000)])
comm.Allreduce(MPI.IN_PLACE, values)
assert list(values) == [total + i * comm.size for i in range(50_000)]

inputs = [array("i", [comm.rank * i] * 10) for i in range(100)]
outputs = [array("i", [0] * 10) for _ in inputs]
MPI.Request.Waitall([comm.Iallreduce(a, b, MPI.MAX) for a, b in zip(inputs, outputs)])
assert [output[9] for output in outputs] == [(comm.size - 1) * i for i in range(100)]

assert comm.allreduce([comm.rank]) == list(range(comm.size))
assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
assert sys.argv[1] in MPI.Get_library_version()
