"""Prints where PyTorch's calls of NCCL lead, for those that the shim wraps, and then makes one."""

import ctypes
import os
import re
import subprocess
from ctypes import c_char_p, c_void_p
from pathlib import Path

import torch


class Place(ctypes.Structure):
    _fields_ = (("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("address", c_void_p))


def place_of(address):
    ctypes.CDLL(None).dladdr(c_void_p(address), ctypes.byref(place := Place()))
    return place


def tool(*command):
    return subprocess.check_output(command, text=True)


path = Path(torch.__file__).parent / "lib/libtorch_cuda.so"
library = ctypes.CDLL(str(path), os.RTLD_NOLOAD)
base = c_void_p.from_address(library._handle).value  # a handle is a link_map, which begins with that
wrapped = tool("nm", "-D", "--defined-only", "--format=just-symbols", os.environ["LD_PRELOAD"]).split()
slots = re.findall(r"^(\w+) .*_(?:JUMP_SLOT|GLOB_DAT) +\w+ (nccl\w+)", tool("readelf", "-rW", path), re.M)
targets = {name: c_void_p.from_address(base + int(at, 16)).value for at, name in slots if name in wrapped}
for name, target in targets.items():
    print(name, place_of(target).file.decode())

result = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 7)(targets["ncclAllReduce"])(0, 0, 1, 7, 0, 0, 0)
library.ncclGetLastError.restype = c_char_p
print(result, library.ncclGetLastError(None).decode())
