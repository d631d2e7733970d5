"""The registry of trained tensors, which have the same numbers on all ranks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim.gradient_round import name_gradients
from _hvdshim.native import all_agree, c, ok, refuse
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job
from _hvdshim.torch import cuda_setup, tensors
from _hvdshim.weak_tables import forgetting

references: list[weakref.ref[Tensor]] = []
shapes_digest = 0
_known: dict[int, weakref.ref[Tensor]] = {}
_names: set[str] = set()


def is_registered(tensor: object) -> bool:
    return id(tensor) in _known


def trained() -> list[Tensor]:
    return [tensor for known in references if (tensor := known()) is not None and tensor.requires_grad]


def with_gradients() -> list[Tensor]:
    return [tensor for known in references if (tensor := known()) is not None and tensor.grad is not None]


def make_equal(state: Sequence[Tensor]) -> None:
    """Gives every rank the values of rank 0. With shared seeds they mostly have them already."""
    if not all_agree(hash(tuple((*tensor.shape, tensor.element_size()) for tensor in state))):
        refuse("the ranks have built different models; the program must build the same one on each")
    if not all_agree(tensors.digest(state)):
        for tensor in state:
            tensors.broadcast(tensor)


def connect_gpu(candidates: Iterable[Tensor]) -> bool:
    """Connects the ranks' GPUs before a forward pass takes the memory, if all have a parameter there."""
    on_gpu = next((tensor for tensor in candidates if tensor.is_cuda), None)
    if on_gpu is None:
        return False
    tensors.use_gpu(on_gpu)
    return bool(ok(c.distribute_connect_gpu()))


def move(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Replaces Module._apply, which `to` and `cuda` call, to notice a model that leaves the CPU."""
    moved = original(module, *args, **kwargs)
    may_ask = not cuda_setup.in_use and job.is_here() and not (job.nested or job.in_backward)
    if may_ask and connect_gpu(filter(is_registered, module._parameters.values())):
        cuda_setup.begin_use()
    return moved


@functools.lru_cache(None)
def watch_moves() -> None:
    replace(nn.Module, "_apply", move)


def register(candidates: Iterable[Tensor], loose: bool = False, names: dict[int, str] | None = None) -> None:
    """Registers new parameters. `loose` means found outside a module. `names` is keyed by a tensor's id."""
    global shapes_digest
    new = {
        id(tensor): tensor
        for tensor in candidates
        if not is_registered(tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and not hasattr(tensor, "placement")
    }
    for tensor in new.values():
        if not tensors.is_plain(tensor):
            refuse(
                "distribute trains dense parameters on the CPU or a CUDA device, and one of this "
                f"program's is a {tensor.layout} {type(tensor).__name__} on {tensor.device}"
            )
        if tensor.is_cuda:
            tensors.use_gpu(tensor)
            cuda_setup.begin_use()
        if tensor.requires_grad and tensor.dtype not in tensors.TYPES:
            refuse(f"cannot add up gradients of type {tensor.dtype}")
        if loose and plain.divided and tensor.dim():
            ok(c.check_trained(len(tensor)))
    if not new:
        return
    make_equal(list(new.values()))
    if not connect_gpu(new.values()):
        watch_moves()
    # Name the gradients for reports. A repeated name, such as two models' "0.weight", gets a number.
    wanted = [(names or {}).get(key, "") for key in new]
    unique = [f"{name} #{at}" if name in _names else name for at, name in enumerate(wanted, len(references))]
    _names.update(filter(None, unique))
    name_gradients(len(references), unique)
    for key, tensor in new.items():
        _known[key] = forgetting(_known, tensor)
        references.append(_known[key])
        shapes_digest = hash((shapes_digest, *tensor.shape)) % 2**64
