"""The terms of a loss, read from its graph. Warns of those that a slice changes in a way we cannot undo."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from _hvdshim import parameters
from _hvdshim.native import DOUBT_COUPLING, DOUBT_DIVISOR, DOUBT_FACTOR, DOUBT_SUM, SLICE, c
from _hvdshim.state import job

ROOT, TOTAL, DIVIDED = "hvdshim root", "hvdshim total", "hvdshim divided"  # keys in a node's metadata
LINEAR = ("Add", "Sub", "Rsub", "Mul", "Neg", "Div", "Stack", "Clone", "Alias", "ToCopy")
CURVED = ("Sqrt", "Log", "Log10", "Exp", "Pow")

_when_whole: set[Any] = set()  # constants and shapes that do not come from the slice


def kind_of(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def is_slice_size(value: float) -> bool:
    return value.is_integer() and abs(value) < 2**62 and bool(c.is_slice_size(int(value)))


def constant_of(node: Any) -> float | None:
    """What a node multiplies or divides by, if that has no gradient."""
    sides = dict(zip(("_saved_self", "_saved_other"), node.next_functions))
    fixed = [name for name, (child, _) in sides.items() if child is None]
    if (
        kind_of(node) not in ("Mul", "Div")
        or not fixed
        or (kind_of(node), fixed[0]) == ("Div", "_saved_self")
    ):
        return None
    value = getattr(node, fixed[0], None)
    return float(value) if isinstance(value, Tensor) and value.numel() == 1 else None


def effect_of(node: Any) -> str:
    """What a node does to the terms below it."""
    kind, constant = kind_of(node), constant_of(node)
    if kind in CURVED:
        return "curve"
    if constant and not job.divided:
        _when_whole.add(constant)
    if DIVIDED in node.metadata:
        return str(node.metadata[DIVIDED])
    if not constant or constant in _when_whole:
        return ""
    divisor = constant if kind == "Div" else round(1 / constant, 6)
    if kind == "Mul" and is_slice_size(constant):
        return "times size"
    return "by size" if is_slice_size(divisor) else "count" if divisor.is_integer() else ""


def terms_of(root: Any) -> Iterator[tuple[Any, list[str]]]:
    waiting: list[tuple[Any, list[str]]] = [(root, [])]
    seen = set()
    while waiting:
        node, effects = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        kind, children = kind_of(node), [child for child, _ in node.next_functions]
        of_stack = kind in ("Sum", "Mean") and kind_of(children[0]) == "Stack"
        if ROOT not in node.metadata and (of_stack or kind in LINEAR + CURVED):
            own = [effect_of(node), "curve"] if kind == "Div" else [effect_of(node)] * len(children)
            waiting += [(child, [*effects, effect]) for child, effect in zip(children, own)]
        else:
            yield node, effects


def runs_over_slice(node: Any) -> bool:
    shape = tuple(getattr(node, "_saved_self_sym_sizes", ())) if kind_of(node) in ("Sum", "Mean") else ()
    if not job.divided:
        _when_whole.add(shape)
    weights = (getattr(known(), "shape", None) for known in parameters.references)
    return bool(shape) and shape not in _when_whole and shape not in weights


def root_of(output: Any) -> float:
    """The factor that makes a loss's gradient with respect to the samples what it is in one process."""
    if job.divided and c.policy.partition == SLICE and isinstance(output, Tensor) and output.numel() == 1:
        for node, _ in terms_of(output.grad_fn):
            if ROOT in node.metadata:
                return float(node.metadata[ROOT])
            if kind_of(node) == "Mean" and runs_over_slice(node):
                return float(c.policy.share)
    return 1.0


def doubt_about(node: Any, effects: list[str]) -> int | None:
    over_slice, power = runs_over_slice(node), effects.count("times size") - effects.count("by size")
    if TOTAL in node.metadata:
        return DOUBT_DIVISOR if power < 0 else None
    power -= effects.count("rest by size")
    if over_slice and "curve" in effects:
        return DOUBT_COUPLING
    if over_slice and kind_of(node) == "Sum":
        return DOUBT_SUM if power >= 0 and "count" not in effects and c.policy.follows_losses else None
    return DOUBT_FACTOR if power and not c.policy.sums_losses else None


def check(root: Any) -> None:
    """On a whole batch this only learns."""
    for node, effects in terms_of(root) if c.policy.partition == SLICE else ():
        doubt = doubt_about(node, effects)
        if doubt is not None and job.divided:
            c.doubt_loss(doubt)
