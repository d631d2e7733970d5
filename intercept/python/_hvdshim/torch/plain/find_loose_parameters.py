"""With plain batches, searches a loss's graph now and then for trained tensors outside modules."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor, nn

from _hvdshim.native import SLICE, all_agree, c, refuse
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job
from _hvdshim.torch import parameters, tensors
from _hvdshim.torch.plain import module_call
from _hvdshim.weak_tables import forgetting

_unregistered_leaves: dict[int, tuple[weakref.ref[Tensor], int]] = {}


def is_trained(leaf: Tensor) -> bool:
    """Whether a leaf has outlived a batch. An input may require a gradient too, but goes with its batch."""
    now = module_call.progress or job.torch_passes
    entry = (forgetting(_unregistered_leaves, leaf), now)
    return _unregistered_leaves.setdefault(id(leaf), entry)[1] != now


def run(outputs: list[Any]) -> None:
    unknown = [leaf for leaf in tensors.graph_leaves(outputs) if not parameters.is_registered(leaf)]
    declared = [leaf for leaf in unknown if isinstance(leaf, nn.Parameter)]
    lasting = [leaf for leaf in unknown if is_trained(leaf)]
    sliced = plain.divided_passes and c.policy.partition == SLICE
    if lasting and sliced and not all_agree(tensors.digest(lasting)):
        refuse(
            "a tensor outside any module and optimizer has been trained on one slice's data; give it to "
            "an optimizer, or use it from the first step on"
        )
    parameters.register(declared, loose=True)
    parameters.register(lasting)
