"""The tensors that are trained, numbered alike on all ranks."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from _hvdshim import gpus, tensors
from _hvdshim.native import c, name_gradients, ok, refuse
from _hvdshim.state import forgetting, job

references: list[weakref.ref[Tensor]] = []
shapes_digest = 0
_known: dict[int, weakref.ref[Tensor]] = {}
_names: set[str] = set()


def is_adopted(tensor: object) -> bool:
    return id(tensor) in _known


def trained() -> list[Tensor]:
    return [tensor for known in references if (tensor := known()) is not None and tensor.requires_grad]


def equalise(state: Sequence[Tensor]) -> None:
    """Gives every rank the values of rank 0. With shared seeds they mostly have them already."""
    if not ok(
        c.replica_agree(hash(tuple((*tensor.shape, tensor.element_size()) for tensor in state)) % 2**64)
    ):
        refuse("the ranks have built different models; the program must build the same one on each")
    if not ok(c.replica_agree(tensors.digest(state))):
        for tensor in state:
            tensors.broadcast(tensor)


def christen(wanted: list[str]) -> None:
    """Two models may both have a "0.weight"."""
    names = [f"{name} #{len(references) + at}" if name in _names else name for at, name in enumerate(wanted)]
    _names.update(filter(None, names))
    name_gradients(len(references), names)


def adopt(candidates: Iterable[Tensor], loose: bool = False, names: dict[int, str] | None = None) -> None:
    """`loose` ones were not found in a module. `names` go by id."""
    global shapes_digest
    new = {
        id(tensor): tensor
        for tensor in candidates
        if not is_adopted(tensor)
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
            gpus.begin_use()
        if tensor.requires_grad and tensor.dtype not in tensors.TYPES:
            refuse(f"cannot add up gradients of type {tensor.dtype}")
        if loose and job.divided and tensor.dim():
            ok(c.check_trained(len(tensor)))
    if not new:
        return
    equalise(list(new.values()))
    christen([(names or {}).get(key, "") for key in new])
    for key, tensor in new.items():
        _known[key] = forgetting(_known, tensor)
        references.append(_known[key])
        shapes_digest = hash((shapes_digest, *tensor.shape)) % 2**64
