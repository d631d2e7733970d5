"""Gives the mock of PyTorch's CUDA backend the driver's devices, as far as Python's side of it needs them.

PyTorch's own code counts them, checks their numbers and runs DataParallel. Every tensor still lies on cuda:0.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import mock_torch
import torch
from torch.nn.parallel import comm

driver = ctypes.CDLL("libcuda.so.1")


def count():
    found = ctypes.c_int()
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(found)) else found.value


def properties(ordinal):
    uuid = ctypes.create_string_buffer(16)
    assert count() and not driver.cuDeviceGetUuid_v2(uuid, ordinal), "invalid device ordinal"
    return SimpleNamespace(uuid=uuid.value.decode(), total_memory=1, multi_processor_count=1)


def seed_all(seed):
    for generator in torch.cuda.default_generators:
        generator.manual_seed(seed)


def broadcast(tensors, devices):
    return [
        [each.view_as(each) for each in tensors],
        *([each.clone() for each in tensors] for _ in devices[1:]),
    ]


def scatter(tensor, devices, sizes, dim, streams):
    chunks = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return tuple(chunk.to("cuda", copy=True) for chunk in chunks)


torch._C._cuda_getDeviceCount = count
vars(torch.cuda).update(
    _raw_device_count_nvml=lambda: 8,
    _get_device_properties=properties,
    current_device=lambda: 0,
    device=type("device", (contextlib.nullcontext,), {}),
    stream=contextlib.nullcontext,
    default_generators=(mock_torch.generator, *(torch.Generator() for _ in range(7))),
    manual_seed_all=seed_all,
)
vars(comm).update(
    broadcast_coalesced=broadcast,
    reduce_add_coalesced=lambda gradients, device: tuple(map(sum, zip(*gradients))),
    scatter=scatter,
    gather=lambda tensors, dim, device: torch.cat(tensors, dim),
)
