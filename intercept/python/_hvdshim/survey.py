"""An occasional look through a loss's graph, for trained tensors outside modules."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from _hvdshim import parameters, tensors
from _hvdshim.native import SLICE, c, ok, refuse
from _hvdshim.state import forgetting, job

_strangers: dict[int, tuple[weakref.ref[Tensor], int]] = {}


def leaves(nodes: list[Any]) -> Iterator[Tensor]:
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if hasattr(node, "variable"):
            yield node.variable
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                nodes.append(child)


def is_trained(leaf: Tensor) -> bool:
    """An input may ask for its gradient too, but does not outlive its batch."""
    now = job.progress or job.passes
    entry = (forgetting(_strangers, leaf), now)
    return _strangers.setdefault(id(leaf), entry)[1] != now


def run(outputs: list[Any]) -> None:
    nodes = [
        node
        for output in outputs
        if (node := getattr(output, "grad_fn", getattr(output, "node", None))) is not None
    ]
    strangers = [leaf for leaf in leaves(nodes) if not parameters.is_adopted(leaf)]
    declared = [leaf for leaf in strangers if isinstance(leaf, nn.Parameter)]
    lasting = [leaf for leaf in strangers if is_trained(leaf)]
    sliced = job.divided_passes and c.policy.partition == SLICE
    if lasting and sliced and not ok(c.replica_agree(tensors.digest(lasting))):
        refuse(
            "a tensor outside any module and optimizer has been trained on one slice's data; give it to "
            "an optimizer, or use it from the first step on"
        )
    parameters.adopt(declared, loose=True)
    parameters.adopt(lasting)
