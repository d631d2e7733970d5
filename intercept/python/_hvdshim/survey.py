"""An occasional look through a loss's graph, for trained tensors outside modules and for doubtful terms."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from _hvdshim import parameters, tensors
from _hvdshim.native import SLICE, c, ok, refuse
from _hvdshim.state import forgetting, job

ROOT, TOTAL, DIVIDED = "hvdshim root", "hvdshim total", "hvdshim divided"  # keys in a node's metadata
LINEAR = ("Add", "Sub", "Rsub", "Mul", "Neg", "Div", "Stack", "Sum", "Clone", "Alias", "ToCopy")

_strangers: dict[int, tuple[weakref.ref[Tensor], int]] = {}
_warned: set[str] = set()


def root_of(output: Any) -> float:
    node = getattr(output, "grad_fn", None)
    return 1.0 if node is None else float(node.metadata.get(ROOT, 1.0))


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


def warn(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        c.replica_warn(text.encode())


def is_slice_size(value: Any) -> bool:
    is_number = isinstance(value, float) or (value is not None and value.numel() == 1)
    return is_number and float(value).is_integer() and bool(c.is_slice_size(int(value)))


def check_terms(root: Any) -> None:
    terms, seen = [(root, False, False)], set()
    while terms:
        node, divided, by_slice = terms.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = type(node).__name__
        if TOTAL in node.metadata and by_slice:
            warn(
                "a summed loss seems to be divided by the size of one slice; if so, set loss_reduction = "
                "mean in [optimizer]"
            )
        if ROOT in node.metadata or not name.startswith(tuple(f"{kind}Backward" for kind in LINEAR)):
            continue
        sizes = getattr(node, "_saved_self_sym_sizes", ()) if name.startswith("Sum") else ()
        if sizes and c.is_slice_size(sizes[0]) and "Stack" not in type(node.next_functions[0][0]).__name__:
            if not divided and not c.policy.sums_losses:
                warn(
                    "the loss has a hand-written term that seems to add up over the batch, and is taken "
                    "for a mean; if it is a sum, set loss_reduction = sum in [optimizer]"
                )
            continue
        if name.startswith("Div"):
            divided = True
            by_slice = by_slice or (
                DIVIDED not in node.metadata and name.endswith("0") and is_slice_size(node._saved_other)
            )
        terms += [(child, divided, by_slice) for child, _ in node.next_functions]


def run(outputs: list[Any]) -> None:
    nodes = [
        node
        for output in outputs
        if (node := getattr(output, "grad_fn", getattr(output, "node", None))) is not None
    ]
    for node in nodes if job.divided and c.policy.partition == SLICE else ():
        check_terms(node)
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
