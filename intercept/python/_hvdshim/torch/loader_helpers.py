"""What every wrapper of DataLoader needs, with sharded tensors or plain batches."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import Subset

from _hvdshim.native import BY_AUTO, BY_INDICES, c
from _hvdshim.torch.tensors import digest


def digest_indices(indices: Any) -> int:
    if isinstance(indices, torch.Tensor):
        return digest([indices])
    try:
        return hash(tuple(map(int, indices)) if hasattr(indices, "__len__") else int(indices))
    except (TypeError, ValueError):
        return 0


def digest_subsets(dataset: Any) -> int:
    """Equal indices into different splits of a data set are different samples."""
    total = 0
    while isinstance(dataset, Subset):
        total, dataset = hash((total, digest_indices(dataset.indices))), dataset.dataset
    return total


def may_cut_indices(stacks: bool) -> bool:
    """Whether a rank may load only its own samples. `stacks` means that they go to `default_collate`."""
    return bool(c.policy.slice_by == BY_INDICES or (c.policy.slice_by == BY_AUTO and stacks))
