"""nn.DataParallel on the rank's one GPU.

Its results depend on how it cuts the batch: batch norm sees one chunk, only the first replica's buffers
last, and a loss comes back once for each chunk. So the chunks and replicas stay as they are. They all lie on
the first of its devices and run in turn, and each chunk is divided among the ranks.
"""

from __future__ import annotations

import contextlib
import importlib
from types import SimpleNamespace
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor
from torch.cuda._utils import _get_device_index

from _hvdshim.patching import replace
from _hvdshim.torch.sharded.context import forbid_replay, now


def gpu(device: Any) -> torch.device:
    return torch.device("cuda", _get_device_index(device, optional=True))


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
        state = used.get_state()
        used.set_state(meant.get_state())
        meant.set_state(state)

    exchange()
    try:
        yield
    finally:
        exchange()


def apply_in_turn(
    original: Any, modules: Any, inputs: Any, kwargs_tup: Any = None, devices: Any = None
) -> Any:
    forbid_replay("DataParallel makes new replicas in each call")
    places = [gpu(device) for device in devices or [None] * len(modules)]
    outputs, rows = [], now.rows
    now.rows = 0  # each chunk is a batch of its own
    try:
        for module, given, options, place in zip(modules, inputs, kwargs_tup or [{}] * len(modules), places):
            with torch.cuda.device(places[0]), drawing_as(place, places[0]):
                outputs.append(module(*(given if isinstance(given, (list, tuple)) else (given,)), **options))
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
