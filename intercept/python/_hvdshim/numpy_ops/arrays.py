"""NumPy arrays as the library sees them. Keras and TensorFlow hand their values over in this form."""

from __future__ import annotations

import ctypes
import functools
import math
import pickle
from typing import Any, Iterable

import numpy as np

from _hvdshim.native import RESEED, SLICED, Array, c, ok, ref, refuse
from _hvdshim.state import job

NAMES = {"float": "f", "bfloat": "bf", "uint": "u", "int": "i"}
COMPLEX = {"complex64": "complex f32", "complex128": "complex f64"}
SPARSE = c.type_named(b"sparse")  # one past the last
ALIGNMENT = 64  # TensorFlow copies an array that has less


@functools.lru_cache(None)
def type_of(dtype: Any) -> int:
    kind = dtype.name.rstrip("0123456789")
    number = c.type_named(COMPLEX.get(dtype.name, f"{NAMES.get(kind)}{8 * dtype.itemsize}").encode())
    if number == SPARSE:
        refuse(f"cannot add up tensors of type {dtype}")
    return int(number)


def address(array: Any) -> int:
    return int(array.ctypes.data)


def describe(array: Any) -> Any:
    return ref(Array(address(array), array.size, type_of(array.dtype)))


def empty(shape: tuple[int, ...], dtype: Any) -> Any:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % ALIGNMENT)


def digest(arrays: Iterable[Any]) -> int:
    total = 0
    for given in arrays:
        array = np.asarray(given, order="C")
        shape = hash(array.shape) % 2**64
        if array.dtype.hasobject:
            array = np.frombuffer(repr(array.tolist()).encode(), np.uint8)
        total = c.digest(total ^ shape, address(array), array.nbytes)
    return total


def are_alike(*arrays: Any) -> bool:
    return bool(ok(c.replica_agree(digest(arrays))))


def add_up(values: Any) -> Any:
    """The sum over the ranks, in a new array."""
    total = np.array(values, order="C")
    ok(c.replica_sum(describe(total)))
    return total


def has_weight() -> bool:
    """Not so for a rank that has run out of data, and repeats a batch."""
    return bool(job.batch.count or not job.batch.size)


def average(arrays: list[Any]) -> list[Any]:
    """Each rank counts by its part of the batch."""
    sliced = job.batch.division == SLICED and c.policy.partition < RESEED
    weight = job.batch.count if sliced else float(has_weight())
    flat = np.concatenate([[], *(np.asarray(array, np.float64).ravel() for array in arrays)])
    ok(c.replica_mean(describe(flat), weight))
    parts = np.split(flat, np.cumsum([np.size(array) for array in arrays]))
    return [part.reshape(np.shape(old)).astype(np.asarray(old).dtype) for part, old in zip(parts, arrays)]


def gather(rows: Any) -> tuple[Any, int]:
    """Every rank's rows, in the order of the ranks, and where this one's begin."""
    before = ctypes.c_int64()
    whole = np.zeros((ok(c.replica_span(len(rows), ref(before))), *rows.shape[1:]), rows.dtype)
    whole[before.value : before.value + len(rows)] = rows
    ok(c.replica_sum(describe(whole.reshape(-1).view(np.uint8))))
    return whole, before.value


def from_rank_0(value: Any) -> Any:
    own = b"" if c.policy.rank else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    data = gather(np.frombuffer(own, np.uint8))[0]
    return pickle.loads(data) if c.policy.rank else value
