"""Arrays on a device, and NCCL's configuration, for programs that call the driver themselves."""

import ctypes
import struct
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

from cuda_api import BF16, IN_PROGRESS, cu, made, nccl

UNDEFINED = -(2**31)
FORMATS = "bBiIqQefdH"


class Config(ctypes.Structure):
    """As of NCCL 2.17."""

    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)),
        *(("cluster", c_int), ("least", c_int), ("most", c_int), ("network", c_void_p)),
    )


def config(blocking):
    return byref(Config(ctypes.sizeof(Config), 0xCAFEBEEF, 21700, blocking, *[UNDEFINED] * 3))


def encode(values, kind):
    if kind == BF16:
        values = [struct.unpack("I", struct.pack("f", value))[0] >> 16 for value in values]
    return struct.pack(f"{len(values)}{FORMATS[kind]}", *values)


def decode(data, kind):
    values = struct.unpack(f"{len(data) // struct.calcsize(FORMATS[kind])}{FORMATS[kind]}", data)
    return (
        [struct.unpack("f", struct.pack("I", v << 16))[0] for v in values] if kind == BF16 else list(values)
    )


class Array:
    """On the device, `offset` elements into its allocation, between two guards that must not change."""

    GUARD = b"\xa5" * 32

    def __init__(self, count, kind, stream, offset=0):
        size = struct.calcsize(FORMATS[kind])
        self.count, self.kind, self.stream, self.bytes = count, kind, stream, count * size
        self.base = made(cu.MemAlloc_v2, (offset + count) * size + 2 * len(self.GUARD)) + offset * size
        self.address = self.base + len(self.GUARD)
        for place in (self.base, self.address + self.bytes):
            cu.MemcpyAsync(place, self.GUARD, len(self.GUARD), stream)

    def write(self, values):
        cu.MemcpyAsync(self.address, encode(values, self.kind), self.bytes, self.stream)
        return self

    def read(self):
        whole = ctypes.create_string_buffer(self.bytes + 2 * len(self.GUARD))
        cu.MemcpyAsync(whole, self.base, len(whole), self.stream)
        cu.StreamSynchronize(self.stream)
        edge = len(self.GUARD)
        assert whole.raw[:edge] == whole.raw[-edge:] == self.GUARD, "memory beside an array was written"
        return decode(whole.raw[edge:-edge], self.kind)


def settle(comm):
    state = c_int(IN_PROGRESS)
    while state.value == IN_PROGRESS:
        nccl.CommGetAsyncError(comm, byref(state))
    assert state.value == 0
