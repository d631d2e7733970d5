"""The library's pack and unpack kernels against a copy within the device."""

from __future__ import annotations

import array
import ctypes
import functools
import random
import statistics
import struct
from collections.abc import Callable
from ctypes import c_double, c_float, c_uint32, c_void_p
from pathlib import Path

from cuda_api import cu, download, made, new_stream, upload, use_device
from harness import HarnessError
from turns import compare

TENSORS, REPEATS = 200, 10
FATBIN_HEADER = struct.pack("IHH", 0xBA55ED50, 1, 16)
# As in shim/kernel/pack.h. The check of the values fails if they part.
UNIT_BYTES, BLOCK_THREADS, BLOCK_UNITS, SEGMENTS, FORM_COPY, FORM_SCALE_F32, FORM_AS_BF16 = (
    16,
    256,
    1024,
    250,
    0,
    3,
    8,
)
# The form, its factor, and how far a tensor lies from a boundary of 16 bytes.
VARIANTS = {
    "": (FORM_COPY, 1, 0),
    ", unaligned": (FORM_COPY, 1, 4),
    ", scaled": (FORM_SCALE_F32, 2, 0),
    ", as bf16": (FORM_AS_BF16, 1, 0),
}


class Segment(ctypes.Structure):
    _fields_ = (("tensor", c_void_p), ("first_unit", c_uint32), ("bytes", c_uint32))


class Launch(ctypes.Structure):
    _fields_ = (
        *(("buffer", c_void_p), ("factor", c_double), ("form", c_uint32), ("units", c_uint32)),
        *(("count", c_uint32), ("segments", Segment * SEGMENTS)),
    )


def load_kernels(library: Path) -> dict[str, int]:
    image = library.read_bytes()
    if FATBIN_HEADER not in image:
        raise HarnessError(f"{library} has no CUDA kernels; build it where nvcc is installed")
    module = made(cu.ModuleLoadData, image[image.index(FATBIN_HEADER) :])
    return {name: made(cu.ModuleGetFunction, module, f"hvd_{name}".encode()) for name in ("pack", "unpack")}


def filled(size: int, index: int) -> bytes:
    """Values that bf16 holds exactly."""
    pattern = array.array("f", [(index + at) % 251 for at in range(251)]).tobytes()
    return (pattern * (size // len(pattern) + 1))[:size]


def plan(addresses: list[int], sizes: list[int], buffer: int, form: int, factor: float) -> Launch:
    stride, launch = (
        UNIT_BYTES * (2 if form == FORM_AS_BF16 else 1),
        Launch(buffer, factor, form, 0, len(sizes)),
    )
    for index, (address, size) in enumerate(zip(addresses, sizes)):
        launch.segments[index] = Segment(address, launch.units, size)
        launch.units += -(-size // stride)
    return launch


def start(kernel: int, launch: Launch, stream: int) -> int:
    blocks, arguments = -(-launch.units // BLOCK_UNITS), (c_void_p * 1)(ctypes.addressof(launch))
    return cu.LaunchKernel(kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream, arguments, None)


def measure(library: Path, total: int, turns: int) -> dict[str, list[float]]:
    use_device(0)
    kernels, stream = load_kernels(library), new_stream()
    cuts = [0, *sorted(random.Random(0).sample(range(4, total, 4), TENSORS - 1)), total]
    sizes = [high - low for low, high in zip(cuts, cuts[1:])]
    source, buffer = upload(bytes(total), stream), upload(bytes(total + TENSORS * UNIT_BYTES), stream)
    work: dict[str, Callable[[], int]] = {"copy": lambda: cu.MemcpyAsync(buffer, source, total, stream)}
    for variant, (form, factor, offset) in VARIANTS.items():
        inputs = [upload(bytes(offset) + filled(size, at), stream) + offset for at, size in enumerate(sizes)]
        outputs = [upload(bytes(offset + size), stream) + offset for size in sizes]
        for name, tensors, by in (("pack", inputs, factor), ("unpack", outputs, 1 / factor)):
            work[name + variant] = functools.partial(
                start, kernels[name], plan(tensors, sizes, buffer, form, by), stream
            )
            work[name + variant]()
        if any(download(outputs[at], size, stream) != filled(size, at) for at, size in enumerate(sizes)):
            raise HarnessError(f"pack and unpack{variant} have changed the values")

    begin, end = made(cu.EventCreate, 0), made(cu.EventCreate, 0)
    times: dict[str, list[float]] = {name: [] for name in work}
    for turn in range(turns):
        for name in list(work)[:: -1 if turn % 2 else 1]:
            work[name]()  # keeps the GPU busy while the rest is queued
            cu.EventRecord(begin, stream)
            for _ in range(REPEATS):
                work[name]()
            cu.EventRecord(end, stream)
            cu.EventSynchronize(end)
            times[name].append(made(cu.EventElapsedTime, begin, end, kind=c_float) / 1e3 / REPEATS)

    print(
        f"\n{total >> 20} MiB in {TENSORS} tensors; medians of {turns} turns, and the rate against a copy's"
    )
    for name, own in times.items():
        print(f"{name:20}{total / statistics.median(own) / 1e9:9.1f} GB/s  {compare(times['copy'], own)}")
    return times
