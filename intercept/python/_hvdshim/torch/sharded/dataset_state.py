"""Inspects a data set for state and random generators, which matter when ranks load different samples."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import random
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any, Iterator

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from _hvdshim.randomness import streams
from _hvdshim.torch import tensors
from _hvdshim.torch.sharded.tensor import Sharded, mirror

DEPTH = 8
SMALL = 64  # a container up to this size may hold transforms or data sets; a larger one holds samples
CONTAINERS = (list, tuple, dict, set)
LIBC = ctypes.CDLL(None)
LIBC.initstate.restype = LIBC.seed48.restype = ctypes.c_void_p
CODE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def mirror_all_in(dataset: Any) -> None:
    """Gathers the sharded tensors that a data set holds, because a rank must be able to load any row."""
    level, seen = [dataset], {id(dataset)}
    for _ in range(DEPTH):
        found = {id(value): value for value in filter(gc.is_tracked, gc.get_referents(*level))}
        level = [value for key, value in found.items() if key not in seen]
        seen.update(found)
        for value in level:
            if type(value) is Sharded:
                mirror(value)
        # Sets are skipped, because their order differs between the ranks.
        level = [value for value in level if not issubclass(type(value), (*CODE, set, frozenset, Tensor))]


def used_by(function: Any) -> list[Any]:
    if type(function) is not types.FunctionType:
        return []
    scope = function.__globals__
    cells = gc.get_referents(*function.__closure__ or ())
    return [*cells, *(scope[name] for name in function.__code__.co_names if name in scope)]


def parts_of(value: Any) -> list[Any]:
    if isinstance(value, CONTAINERS):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= SMALL else []
    if isinstance(value, (*CODE, Tensor, random.Random)):
        return used_by(value)
    if type(value) is types.MethodType:
        return [value.__self__, value.__func__]
    return [*getattr(value, "__dict__", {}).values(), *used_of_class(type(value))]


def used_of_class(kind: type) -> list[Any]:
    """The methods that loading calls, and the class attributes that they name."""
    names, found = ["__getitem__", "__getitems__", "__call__"], []
    for name in names:
        for value in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            found.append(value)
            if type(value) is types.FunctionType:
                names += [used for used in value.__code__.co_names if used not in names]
    return found


def holdings(dataset: Any) -> list[Any]:
    """The objects that a data set can reach through attributes, and through variables that its code names."""
    found, level = {id(dataset): dataset}, [dataset]
    for _ in range(DEPTH):
        new = {id(part): part for value in level for part in parts_of(value) if id(part) not in found}
        found.update(new)
        level = list(new.values())
    return list(found.values())


def state_of(held: list[Any]) -> list[Any]:
    """A snapshot to compare for changes. The caller keeps `held` alive, so no id is reused in between."""

    def describe(value: Any) -> Any:
        if hasattr(type(value), "__next__") and not isinstance(value, io.IOBase):
            return object()  # an iterator's position is invisible, so it always counts as changed
        if isinstance(value, Tensor):
            return None if value.is_inference() else value._version
        if type(value).__name__ == "ndarray":
            return value.tobytes() if value.size <= SMALL else None
        return len(value) if isinstance(value, CONTAINERS) or type(value).__name__ == "deque" else None

    return [(id(value), describe(value), *map(id, parts_of(value))) for value in held]


def digest_samples(samples: list[Any]) -> int:
    """Digests what can be collated: tensors, arrays, numbers and text."""

    def digest(value: Any) -> int:
        if isinstance(value, Tensor):
            return tensors.digest([value], tensors.SAMPLE_BYTES)
        if isinstance(value, (list, tuple, Mapping)):
            return hash(tuple(map(digest, value.values() if isinstance(value, Mapping) else value)))
        if hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
            return zlib.crc32(value.tobytes())
        return zlib.crc32(ascii(value).encode()) if isinstance(value, (int, float, str, bytes)) else 0

    return digest(samples) % 2**64


def generators_in(held: list[Any]) -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    found = [each for each in held if isinstance(each, kinds) and not isinstance(each, random.SystemRandom)]
    # NumPy's generators keep their state in a bit generator.
    return [getattr(value, "_bit_generator", value) for value in found]


def reseed(generator: Any, seed: int, stack: contextlib.ExitStack) -> None:
    if isinstance(generator, torch.Generator):
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        stack.callback(generator.setstate, generator.getstate())
        generator.seed(seed)
    else:
        stack.callback(setattr, generator, "state", generator.state)
        generator.state = type(generator)(seed).state


def reseed_libc(seed: int, stack: contextlib.ExitStack) -> None:
    """Reseeds the generators behind rand() and drand48(), which C extensions use."""
    state = ctypes.create_string_buffer(128)  # the size of libc's default state
    before = LIBC.initstate(ctypes.c_uint(seed >> 16), state, ctypes.c_size_t(len(state)))
    stack.callback(lambda _: LIBC.setstate(ctypes.c_void_p(before)), state)
    stack.callback(LIBC.seed48, ctypes.string_at(LIBC.seed48(seed.to_bytes(8, "little")), 6))


@contextlib.contextmanager
def seeded(generators: list[Any], seed: int) -> Iterator[None]:
    """Seeds the global generators and `generators`. Afterwards all continue as if nothing had been drawn."""
    with streams.seeded(seed), contextlib.ExitStack() as stack:
        reseed_libc(seed, stack)
        if get_worker_info() and "cv2" in sys.modules:  # only in a worker, as its state cannot be restored
            sys.modules["cv2"].setRNGSeed(seed % 2**31)
        for number, generator in enumerate(generators, 1):
            reseed(generator, hash((seed, number)) % 2**63, stack)
        yield
