"""With plain batches, gives every rank rank 0's result of work that all ranks repeat on their GPUs.

cuDNN may choose other algorithms on each rank, and a scheduler may branch on the last bit of a validation
loss. What the script reads later may be the rank's own, so the results are made equal where they arise.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.native import all_agree, c, ok
from _hvdshim.patching import eager
from _hvdshim.plain_step_state import plain
from _hvdshim.torch import tensors

ROUNDING = 5e-2  # of a tensor's norm, in any precision. A larger gap comes from the rank's own random draws.

_own_sites: set[int] = set()  # where the ranks have had different inputs; comparing them waits for the GPU


def can_be_shared(tensor: Tensor) -> bool:
    is_summable = tensor.is_floating_point() and tensor.dtype in tensors.TYPES
    return bool(tensor.is_cuda and is_summable and tensors.is_plain(tensor) and 0 not in tensor.stride())


def take_from_rank_0(own: Tensor) -> None:
    theirs = tensors.allreduce(own.new_zeros(()).expand_as(own) if c.policy.rank else own)
    is_rounding = (theirs - own).nan_to_num_().norm() <= ROUNDING * theirs.norm()
    own.copy_(theirs.where(is_rounding, own))


def digest_of(value: Any) -> int:
    """Covers all of a call's inputs. One that cannot be read counts as different on each rank."""
    if tensors.is_plain(value):
        return hash((*value.shape, tensors.digest([value])))
    if isinstance(value, (list, tuple, Mapping)):
        return hash(tuple(map(digest_of, value.items() if isinstance(value, Mapping) else value)))
    is_simple = value is None or isinstance(value, (int, float, str, torch.dtype))
    text = repr(value if is_simple else c.policy.rank).encode()
    return int(c.digest(is_simple, text, len(text)))


@eager
def share(result: Any, inputs: Any) -> Any:
    """Overwrites the tensors in `result`, if all ranks have just computed them from equal inputs."""
    found = [] if plain.divided else list(filter(can_be_shared, tensors.tensors_in(result)))
    if not found or tensors.is_capturing():
        return result
    site = call_sites.site()
    # Rank 0 may evaluate alone. The ranks' numbers differ, so this asks only whether all are here.
    if site in _own_sites or not ok(c.readings_differ(c.policy.rank, 1, site)):
        return result
    shapes = hash(tuple((*tensor.shape, tensor.element_size()) for tensor in found))
    if not all_agree(shapes + digest_of(inputs)):
        _own_sites.add(site)
        return result
    for tensor in found:
        take_from_rank_0(tensor.data)
    return result
