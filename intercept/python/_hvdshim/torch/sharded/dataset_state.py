"""What a data set holds, as far as it matters when each rank loads other samples."""

from __future__ import annotations

import contextlib
import gc
import io
import random
import sys
import types
from typing import Any, Iterator

import torch
from torch import Tensor

from _hvdshim.randomness import streams
from _hvdshim.torch.sharded import Sharded, mirror

DEPTH = 8
SMALL = 64  # a container of transforms or of data sets, and not of samples
CONTAINERS = (list, tuple, dict, set)
CODE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def mirror_all_in(dataset: Any) -> None:
    """A data set may be made of earlier batches or features, of which a rank must be able to load any row."""
    level, seen = [dataset], {id(dataset)}
    for _ in range(DEPTH):
        found = {id(value): value for value in filter(gc.is_tracked, gc.get_referents(*level))}
        level = [value for key, value in found.items() if key not in seen]
        seen.update(found)
        for value in level:
            if type(value) is Sharded:
                mirror(value)
        # The order in a set differs between the ranks.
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
    """Its attributes and theirs, and the variables that their functions name."""
    found, level = {id(dataset): dataset}, [dataset]
    for _ in range(DEPTH):
        level = list(
            {id(part): part for value in level for part in parts_of(value) if id(part) not in found}.values()
        )
        found.update((id(part), part) for part in level)
    return list(found.values())


def state_of(held: list[Any]) -> list[Any]:
    """Equal twice in a row if nothing has changed. The caller keeps `held`, so no id is used again."""

    def describe(value: Any) -> Any:
        if hasattr(type(value), "__next__") and not isinstance(value, io.IOBase):
            return object()  # where an iterator stands cannot be seen
        if isinstance(value, Tensor):
            return None if value.is_inference() else value._version
        if type(value).__name__ == "ndarray":
            return value.tobytes() if value.size <= SMALL else None
        return len(value) if isinstance(value, CONTAINERS) or type(value).__name__ == "deque" else None

    return [(id(value), describe(value), *map(id, parts_of(value))) for value in held]


def generators_in(held: list[Any]) -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    kinds = (torch.Generator, random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))
    found = [
        value for value in held if isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
    ]
    # NumPy's keep their state in a bit generator.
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


@contextlib.contextmanager
def seeded(generators: list[Any], seed: int) -> Iterator[None]:
    """The global generators and these, which all go on afterwards as if nothing had been drawn."""
    with streams.seeded(seed), contextlib.ExitStack() as stack:
        for number, generator in enumerate(generators, 1):
            reseed(generator, hash((seed, number)) % 2**63, stack)
        yield
