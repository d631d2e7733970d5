"""Averages the buffers that a forward pass changes from one rank's rows, to keep the ranks' models equal."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from _hvdshim.native import c, refuse
from _hvdshim.step_state import job
from _hvdshim.torch import parameters, tensors


class Watched:
    def __init__(self, owner: nn.Module, name: str) -> None:
        self.owner, self.name = weakref.ref(owner), name
        self.is_statistic = isinstance(owner, nn.modules.batchnorm._NormBase)  # updates keep `_version`
        self.seen = self.look()

    def look(self) -> tuple[int, int] | None:
        buffer: Any = getattr(self.owner(), self.name, None)
        is_tracked = tensors.is_plain(buffer) and not buffer.is_inference()
        return (buffer.data_ptr(), buffer._version) if is_tracked else None

    def has_changed(self) -> bool:
        owner = self.owner()
        return self.look() != self.seen or (self.is_statistic and owner is not None and owner.training)


_watched: list[Watched] = []
_owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def register(model: nn.Module) -> None:
    state: list[torch.Tensor] = []
    for owner in model.modules():
        if id(owner) in _owners:
            continue
        _owners[id(owner)] = owner
        own = {
            name: buffer
            for name, buffer in owner.named_buffers(recurse=False)
            if tensors.is_plain(buffer) and not nn.parameter.is_lazy(buffer)
        }
        state += own.values()
        is_scripted = isinstance(owner, torch.jit.ScriptModule)
        if c.policy.sync_norm and not job.shards and is_scripted and "BatchNorm" in owner.original_name:
            refuse(
                "batch norm inside TorchScript sees only one rank's samples; to accept that, set "
                "sync_batchnorm = off in [optimizer]"
            )
        if not (c.policy.sync_norm and isinstance(owner, nn.modules.batchnorm._BatchNorm)):
            _watched.extend(Watched(owner, name) for name in own)
    if state:
        parameters.make_equal(state)


def average(share: float) -> None:
    if not _watched:
        return
    changed = torch.tensor([entry.has_changed() for entry in _watched], dtype=torch.int64, device="cpu")
    entries = [entry for entry, count in zip(_watched, tensors.allreduce(changed).tolist()) if count]
    current: list[Any] = [getattr(entry.owner(), entry.name, None) for entry in entries]
    found = [buffer.data for buffer in current if tensors.is_plain(buffer)]
    for buffer in found:
        if buffer.is_cuda and buffer.dtype == torch.int64:  # a broadcast would wait for the GPU
            buffer.copy_(tensors.allreduce(buffer * (c.policy.rank == 0)))
        elif not buffer.is_floating_point():
            tensors.broadcast(buffer)
    floats = [buffer for buffer in found if buffer.is_floating_point()]
    for on_gpu in sorted({buffer.is_cuda for buffer in floats}):
        alike = [buffer for buffer in floats if buffer.is_cuda == on_gpu]
        # Divide by the sum of the shares, which is below 1 if a rank has just been lost.
        parts = [*(buffer.flatten().double() for buffer in alike), alike[0].new_ones(1, dtype=torch.float64)]
        sums = tensors.allreduce(torch.cat(parts) * share if share else torch.zeros_like(torch.cat(parts)))
        means = torch.where(sums[-1] > 0, sums[:-1] / sums[-1], torch.cat(parts[:-1]))
        for buffer, mean in zip(alike, means.split([buffer.numel() for buffer in alike])):
            buffer.copy_(mean.view(buffer.shape))
    for entry in entries:
        entry.seen = entry.look()
