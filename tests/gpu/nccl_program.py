"""One rank of a program that uses NCCL. It runs the named case, and saves every array that it gets back.

Values are small whole numbers unless a case says otherwise, so the order of a sum does not show."""

import contextlib
import ctypes
import json
import os
import random
import sys
import threading
import time
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

import cuda_api
import driver
from cuda_api import AVERAGE, BF16, F16, F32, F64, I8, MAX, MIN, PRODUCT, SUM, cu, made, nccl
from driver import Array

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
draws = random.Random(RANK)


@contextlib.contextmanager
def group():
    nccl.GroupStart()
    yield
    nccl.GroupEnd()


def connect(name="world", *config):
    create = nccl.CommInitRankConfig if config else nccl.CommInitRank
    return made(create, SIZE, cuda_api.shared_id(RANK, name), RANK, *config)


def filled(count, stream, kind=F32, offset=0):
    return Array(count, kind, stream, offset).write([draws.randint(1, 4) for _ in range(count)])


def reduce(array, comm, op=SUM, into=None):
    into = into or array
    nccl.AllReduce(array.address, into.address, array.count, array.kind, op, comm, array.stream)
    return into


def reduce_all(arrays, comm):
    with group():
        return [reduce(array, comm) for array in arrays]


def several(stream, count=6):
    return [filled(50 + 7 * index, stream) for index in range(count)]


def groups(comm, stream):
    """More tensors than one launch takes, an empty and a large one, nesting, and an input written late."""
    arrays = [filled(index % 70 + 1, stream, offset=index % 4) for index in range(300)]
    late, large, empty = Array(33, F32, stream), filled(140000, stream), Array(0, F32, stream)
    with group():
        reduce_all(arrays[:100], comm)
        outputs = [reduce(array, comm, into=Array(array.count, F32, stream, 1)) for array in arrays[100:]]
        for array in (late, large, empty):
            reduce(array, comm)
        late.write([RANK] * 33)
    return [*arrays, *outputs, late, large, reduce(filled(9, stream), comm)]


def mixed_types(comm, stream):
    """And between them calls that are not packed."""
    nccl.RedOpCreatePreMulSum(byref(doubling := c_int()), byref(c_float(2)), F32, 1, comm)
    kinds = [(kind, op) for kind in range(I8, BF16 + 1) for op in (SUM, PRODUCT, MAX, MIN)]
    kinds += [(kind, AVERAGE) for kind in (F16, F32, F64)] + [(F32, doubling.value)]
    calls = [(filled(count, stream, kind, count % 3), op) for count in (1, 19, 260) for kind, op in kinds]
    for array, op in calls:
        if op == AVERAGE:
            array.write([SIZE * 3] * array.count)
    sent = filled(20, stream)
    with group():
        nccl.Broadcast(sent.address, sent.address, sent.count, F32, 1, comm, stream)
        return [sent, *(reduce(array, comm, op) for array, op in calls)]


def streams(comm, stream):
    """Rank 0 uses one stream where the others use three. The last is read first."""
    own = [stream] * 3 if RANK == 0 else [stream, cuda_api.new_stream(), None]
    arrays = [array for _ in range(3) for one in own for array in several(one, 2)]
    return reduce_all(arrays, comm)[::-1]


def one_group_on_each_stream(comm, stream):
    """Nothing but the communicator orders them, and they share its buffer."""
    batches = [several(cuda_api.new_stream()) for _ in range(4)]
    for arrays in batches:
        reduce_all(arrays, comm)
    return [array for arrays in batches[::-1] for array in arrays[::-1]]


def communicators(comm, stream):
    other, place = c_void_p(), cuda_api.shared_id(RANK, "other")
    with group():
        nccl.CommInitRank(byref(other), SIZE, place, RANK)
    first, second = several(stream), several(cuda_api.new_stream())
    with group():
        for one, two in zip(first, second):
            reduce(one, comm)
            reduce(two, other.value)
    nccl.CommDestroy(other)
    return [*second, *first, *reduce_all(several(stream), comm)]


def split(comm, stream):
    """Rank 2 is left out of the first, and alone in the second."""
    arrays = []
    for color in (c_int(-1 if RANK == 2 else 0), c_int(RANK // 2)):
        nccl.CommSplit(comm, color, c_int(-RANK), byref(child := c_void_p()), None)
        if child.value:
            arrays += reduce_all(several(stream), child.value)
            nccl.CommDestroy(child)
    return arrays + reduce_all(several(stream), comm)


def abort(comm, stream):
    """Rank 0 waits for a group that the others never start, until its watchdog gives the communicator up."""
    reduce_all(several(stream), comm)
    cu.StreamSynchronize(stream)
    if RANK == 0:
        reduce_all(several(stream), comm)
        watchdog = threading.Timer(0.2, nccl.CommAbort, [comm])
        watchdog.start()
        cu.StreamSynchronize(stream)
        watchdog.join()
        Path("aborted").touch()
    else:
        while not Path("aborted").exists():
            time.sleep(0.01)
        nccl.CommAbort(comm)
    again = connect("again")
    arrays = reduce_all(several(stream), again)
    nccl.CommDestroy(again)
    return arrays


def graph_capture(comm, stream):
    """While one stream is captured, another goes on with a communicator of its own."""
    other, beside = connect("other"), several(cuda_api.new_stream())
    arrays = reduce_all(several(stream), comm)
    reduce_all(beside, other)
    cu.StreamSynchronize(stream)
    cu.StreamSynchronize(beside[0].stream)
    cu.StreamBeginCapture_v2(stream, 0)
    reduce_all(arrays, comm)
    reduce_all(beside, other)
    cu.StreamEndCapture(stream, byref(graph := c_void_p()))
    cu.StreamSynchronize(beside[0].stream)
    replay = made(cu.GraphInstantiateWithFlags, graph, 0)
    for _ in range(2):
        cu.GraphLaunch(replay, stream)
    reduce_all(arrays, comm)
    cu.StreamSynchronize(stream)
    cu.GraphExecDestroy(replay)
    cu.GraphDestroy(graph)
    nccl.CommDestroy(other)
    return arrays + beside


def non_blocking(comm, stream):
    other = connect("other", driver.config(blocking=0))
    driver.settle(other)
    arrays = reduce_all(several(stream), other)
    driver.settle(other)
    return arrays + reduce_all(several(stream), comm)


def registered(comm, stream):
    """A buffer is registered on one rank, and then a window on all."""
    arrays = several(stream)
    if RANK == 0:
        nccl.CommRegister(comm, arrays[1].address, arrays[1].bytes, byref(c_void_p()))
    reduce_all(arrays, comm)
    nccl.CommWindowRegister(comm, made(nccl.MemAlloc, 1 << 21), 1 << 21, byref(c_void_p()), 0)
    return arrays + reduce_all(several(stream), comm)


def errors(comm, stream):
    """An estimate runs nothing, and a wrong call fails as it would have."""

    class Estimate(ctypes.Structure):
        _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("time", c_float))

    arrays = several(stream)
    nccl.GroupStart()
    for array in arrays:
        reduce(array, comm)
    nccl.GroupSimulateEnd(byref(Estimate(ctypes.sizeof(Estimate), 0x74685283, 22200, -1)))
    assert nccl.attempt("GroupEnd") == 5
    assert nccl.attempt("AllReduce", arrays[0].address, arrays[0].address, 1, F32, SUM, None, stream) == 4
    return arrays + reduce_all(several(stream), comm)


def one_thread_with_two_gpus(comm, stream):
    comms, arrays = (c_void_p * 2)(), []
    nccl.CommInitAll(comms, 2, None)
    for ordinal in range(2):
        cuda_api.use_device(ordinal)
        arrays.append(several(cuda_api.new_stream()))
    with group():
        for pair in zip(*arrays):
            for array, own in zip(pair, comms):
                reduce(array, own)
    values = []
    for ordinal in range(2):
        cuda_api.use_device(ordinal)
        values += [array.read() for array in arrays[ordinal]]
    return values


def fractions(comm, stream):
    """For compression: a lone call, a group, and what is too small or no sum."""
    arrays = [Array(count, F32, stream, count % 4) for count in (70001, 1024, 2050, 3003, 5, 6, 4000)]
    for array in arrays:
        array.write([draws.uniform(1, 2) for _ in range(array.count)])
    reduce(arrays[0], comm, AVERAGE)
    reduce_all(arrays[1:-1], comm)
    reduce(arrays[-1], comm, MAX)
    return arrays


def stuck(comm, stream):
    arrays = [reduce(filled(9, stream), comm) for _ in range(3)]
    if RANK == 1:
        arrays[-1].read()
        time.sleep(1000)
    return [reduce(filled(count, stream), comm) for count in (11, 12)]


def mismatched(comm, stream):
    reduce(filled(9, stream), comm, MAX if RANK == 1 else SUM)
    time.sleep(1000)


def main(name):
    cuda_api.use_device(RANK % cuda_api.device_count())
    comm = connect()
    waits = cuda_api.cuda_library.mock_waits() if cuda_api.ON_MOCKS else 0
    arrays = globals()[name](comm, cuda_api.new_stream())
    results = {}
    if cuda_api.ON_MOCKS:
        results["waits"] = cuda_api.cuda_library.mock_waits() - waits
        results["collectives"] = cuda_api.nccl_library.mock_collectives()
    results["arrays"] = [array.read() if isinstance(array, Array) else array for array in arrays]
    if name != "abort":
        nccl.CommDestroy(comm)
    Path(f"results/{RANK}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
