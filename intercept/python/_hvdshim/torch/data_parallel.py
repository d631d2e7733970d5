"""nn.DataParallel on the rank's one GPU.

Its results depend on how it cuts the batch: batch norm sees one chunk, only the first replica's buffers
last, and a loss comes back once for each chunk. So the chunks and replicas stay as they are. They all lie on
the first of its devices and run in turn, and each chunk is divided among the ranks.
"""

from __future__ import annotations

import contextlib
import importlib
import threading
from types import SimpleNamespace
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor
from torch.cuda._utils import _get_device_index

from _hvdshim import randomness
from _hvdshim.native import refuse
from _hvdshim.patching import replace
from _hvdshim.torch.sharded.context import forbid_replay, now

LONGEST_WAIT = 120  # seconds


def gpu(device: Any) -> torch.device:
    return torch.device("cuda", _get_device_index(device, optional=True))


def is_movable(value: Any) -> bool:
    return value.is_cuda if isinstance(value, Tensor) else hasattr(value, "to")


def scatter(devices: Sequence[Any], sizes: None, dim: int, batch: Tensor) -> Sequence[Tensor]:
    batch = batch.to(gpu(devices[0]))
    if len(devices) == 1:
        return (batch,)
    first, *others = batch.chunk(len(devices), dim)
    return (first, *(chunk.clone() for chunk in others))  # a replica may write to its chunk


def gather(device: Any, dim: int, *outputs: Tensor) -> Tensor:
    joined = torch.stack(outputs) if dim == 0 and not outputs[0].dim() else torch.cat(outputs, dim)
    return joined.to("cpu" if device in ("cpu", -1) else gpu(device))


def broadcast(original: Any, tensors: Sequence[Tensor], devices: Sequence[Any], detach: bool = False) -> Any:
    """The first replica shares the module's memory. An alias keeps a parameter out of its `parameters()`."""
    first = [tensor if detach else tensor[...] for tensor in tensors]
    return [first, *([(each.detach() if detach else each).clone() for each in tensors] for _ in devices[1:])]


@contextlib.contextmanager
def drawing_as(device: torch.device, home: torch.device) -> Iterator[None]:
    """Random draws on `home` take the numbers that they would take on `device`."""
    used, meant = (torch.cuda.default_generators[each.index] for each in (home, device))

    def exchange() -> None:
        if used is not meant:
            for generator, state in (used, meant.get_state()), (meant, used.get_state()):
                randomness.restore(generator, state, is_own=randomness.streams.shared is not None)

    exchange()
    try:
        yield
    finally:
        exchange()


@contextlib.contextmanager
def bounding_waits() -> Iterator[None]:
    """Replicas may wait for each other, as those of some synchronised batch norms do, and would hang when
    they run in turn. Queues, events, barriers and semaphores all wait on a Condition."""
    original, caller = threading.Condition.wait, threading.get_ident()

    def wait(condition: threading.Condition, timeout: float | None = None) -> bool:
        if timeout is not None or threading.get_ident() != caller:
            return original(condition, timeout)
        if not original(condition, LONGEST_WAIT):
            refuse(
                f"a replica of DataParallel has waited {LONGEST_WAIT} s for another thread. A rank runs the "
                "replicas in turn, so they cannot wait for each other; give DataParallel one device"
            )
        return True

    threading.Condition.wait = wait  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        threading.Condition.wait = original  # type: ignore[method-assign]


def apply_in_turn(
    original: Any, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None
) -> Any:
    forbid_replay("DataParallel makes new replicas in each call")
    places = [gpu(device) for device in devices or [None] * len(modules)]
    outputs, rows = [], now.rows
    now.rows = 0  # each chunk is a batch of its own
    try:
        for module, given, options, place in zip(modules, inputs, kwargs_tup or [{}] * len(modules), places):
            arguments = given if isinstance(given, (list, tuple)) else (given,)
            if place != places[0]:  # a subclass with a `scatter` of its own has sent the chunk to `place`
                arguments = [each.to(places[0]) if is_movable(each) else each for each in arguments]
            waits = bounding_waits() if len(modules) > 1 else contextlib.nullcontext()
            with torch.cuda.device(places[0]), drawing_as(place, places[0]), waits:
                outputs.append(module(*arguments, **options))
    finally:
        now.rows = rows
    return outputs


def install() -> None:
    # In the package, functions hide the modules of the same names.
    cutting, copying, running = (
        importlib.import_module(f"torch.nn.parallel.{name}")
        for name in ("scatter_gather", "replicate", "data_parallel")
    )
    vars(cutting).update(Scatter=SimpleNamespace(apply=scatter), Gather=SimpleNamespace(apply=gather))
    replace(copying, "_broadcast_coalesced_reshape", broadcast)
    for owner in (running, torch.nn.parallel):
        replace(owner, "parallel_apply", apply_in_turn)
