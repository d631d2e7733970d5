"""The CUDA driver and NCCL through ctypes: the real ones, or the tests' mocks where GPU_MOCKS is set."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import time
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16 = range(10)
SUM, PRODUCT, MAX, MIN, AVERAGE = range(5)
IN_PROGRESS = 7
ON_MOCKS = "GPU_MOCKS" in os.environ


def nccl_path() -> str:
    """PyTorch's own, if it has one."""
    wheel = None if ON_MOCKS else importlib.util.find_spec("nvidia")
    folders = (wheel and wheel.submodule_search_locations) or []
    found = [path for folder in folders for path in Path(folder).glob("nccl/lib/libnccl.so.2")]
    return str(found[0]) if found else "libnccl.so.2"


class Library:
    """Calls raise on an error. A plain integer is passed in 64 bits."""

    def __init__(self, library: ctypes.CDLL, prefix: str, accepted: tuple[int, ...]) -> None:
        self.library, self.prefix, self.accepted = library, prefix, accepted

    def attempt(self, name: str, *arguments: Any) -> int:
        words = (c_size_t(value) if type(value) is int else value for value in arguments)
        return int(getattr(self.library, self.prefix + name)(*words))

    def __getattr__(self, name: str) -> Callable[..., int]:
        def call(*arguments: Any) -> int:
            if (result := self.attempt(name, *arguments)) not in self.accepted:
                raise OSError(f"{self.prefix}{name} gave {result}")
            return result

        return call


cuda_library = ctypes.CDLL("libcuda.so.1")
nccl_library = ctypes.CDLL(nccl_path(), os.RTLD_GLOBAL)
cu = Library(cuda_library, "cu", (0,))
# By the global scope, as a program that links NCCL finds it: a preloaded library comes first.
nccl = Library(ctypes.CDLL(None), "nccl", (0, IN_PROGRESS))


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def made(function: Callable[..., int], *arguments: Any, kind: Any = c_void_p) -> Any:
    function(byref(result := kind()), *arguments)
    return result.value


def device_count() -> int:
    cu.Init(0)
    return int(made(cu.DeviceGetCount, kind=c_int))


def use_device(ordinal: int) -> None:
    cu.Init(0)
    cu.CtxSetCurrent(made(cu.DevicePrimaryCtxRetain, ordinal))


def new_stream() -> int:
    return int(made(cu.StreamCreateWithPriority, 1, 0))


def shared_id(rank: int, name: str) -> Id:
    path = Path(f"{name}.id")
    if rank == 0:
        nccl.GetUniqueId(byref(made_id := Id()))
        Path(f"{name}.draft").write_bytes(bytes(made_id))
        Path(f"{name}.draft").rename(path)
    while not path.exists():
        time.sleep(0.005)
    return Id.from_buffer_copy(path.read_bytes())


def upload(data: bytes, stream: int) -> int:
    address = int(made(cu.MemAlloc_v2, len(data)))
    cu.MemcpyAsync(address, data, len(data), stream)
    return address


def download(address: int, size: int, stream: int) -> bytes:
    cu.MemcpyAsync(data := ctypes.create_string_buffer(size), address, size, stream)
    cu.StreamSynchronize(stream)
    return data.raw
