"""Buffers that a forward pass changes from one slice's data. They are averaged to keep the ranks alike."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import nn

from _hvdshim import parameters, tensors
from _hvdshim.native import c, refuse
from _hvdshim.state import job


class Watched:
    def __init__(self, owner: nn.Module, name: str) -> None:
        self.owner, self.name = weakref.ref(owner), name
        self.is_statistic = isinstance(owner, nn.modules.batchnorm._NormBase)  # its version does not move
        self.seen = self.look()

    def look(self) -> tuple[int, int] | None:
        buffer: Any = getattr(self.owner(), self.name, None)
        return (
            None
            if not tensors.is_plain(buffer) or buffer.is_inference()
            else (buffer.data_ptr(), buffer._version)
        )

    def has_changed(self) -> bool:
        owner = self.owner()
        return self.look() != self.seen or (self.is_statistic and owner is not None and owner.training)


_watched: list[Watched] = []
_owners: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def adopt(model: nn.Module) -> None:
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
        if (
            c.policy.sync_norm
            and not job.shards
            and isinstance(owner, torch.jit.ScriptModule)
            and "BatchNorm" in owner.original_name
        ):
            refuse(
                "batch norm inside TorchScript sees only one rank's samples; to accept that, set "
                "sync_batchnorm = off in [optimizer]"
            )
        if not (c.policy.sync_norm and isinstance(owner, nn.modules.batchnorm._BatchNorm)):
            _watched.extend(Watched(owner, name) for name in own)
    if state:
        parameters.equalise(state)


def average(share: float) -> None:
    if not _watched:
        return
    changed = tensors.add_up(
        torch.tensor([entry.has_changed() for entry in _watched], dtype=torch.int64, device="cpu")
    )
    entries = [entry for entry, count in zip(_watched, changed.tolist()) if count]
    current: list[Any] = [getattr(entry.owner(), entry.name, None) for entry in entries]
    found = [buffer.data for buffer in current if tensors.is_plain(buffer)]
    for buffer in found:
        if buffer.is_cuda and buffer.dtype == torch.int64:  # a broadcast would wait for the GPU
            buffer.copy_(tensors.add_up(buffer * (c.policy.rank == 0)))
        elif not buffer.is_floating_point():
            tensors.broadcast(buffer)
    floats = [buffer for buffer in found if buffer.is_floating_point()]
    for on_gpu in sorted({buffer.is_cuda for buffer in floats}):
        alike = [buffer for buffer in floats if buffer.is_cuda == on_gpu]
        # The shares fall short of 1 if a rank has just been lost.
        parts = [*(buffer.flatten().double() for buffer in alike), alike[0].new_ones(1, dtype=torch.float64)]
        sums = tensors.add_up(torch.cat(parts) * share if share else torch.zeros_like(torch.cat(parts)))
        means = torch.where(sums[-1] > 0, sums[:-1] / sums[-1], torch.cat(parts[:-1]))
        for buffer, mean in zip(alike, means.split([buffer.numel() for buffer in alike])):
            buffer.copy_(mean.view(buffer.shape))
    for entry in entries:
        entry.seen = entry.look()
