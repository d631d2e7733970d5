"""The program's hooks on gradients. They may be non-linear, so each is given the true gradient."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from _hvdshim import sites
from _hvdshim.native import refuse
from _hvdshim.state import job, replace
from _hvdshim.torch import collectives
from _hvdshim.torch.context import forbid_replay, now
from _hvdshim.torch.placement import Placement
from _hvdshim.torch.sharded import Sharded, fit, is_watched, mirror, whole, wrap

register_plain = Tensor.register_hook
_deferred: collections.deque[Callable[[], Any]] = collections.deque()


def to_true(part: Any, placement: Placement | None, site: int) -> Any:
    """`placement` is None for a replicated tensor."""
    if part is None:
        return None
    return collectives.allreduce(part, site) if placement is None else wrap(part, placement)


def to_part(gradient: Any, placement: Placement | None) -> Any:
    if gradient is None:
        return None
    return whole(gradient) * now.seed if placement is None else fit(gradient, placement)


def targets_of(tensor: Any) -> list[Any]:
    """The plain tensors whose gradients add up to this one's."""
    if type(tensor) is not Sharded:
        return [tensor]
    rows = tensor.rows
    if not tensor.mirrored or (rows is not tensor.whole and is_watched(rows)):
        return [rows]
    value = mirror(tensor)
    if rows is value or not rows.requires_grad or value._version != tensor.mirrored[0]:
        return [value]
    return [rows] if tensor.source is None else [rows, value]


def unwrap(tensor: Any) -> tuple[Any, Placement | None]:
    """The plain tensor that autograd goes on from, and its placement."""
    if type(tensor) is Sharded and not tensor.mirrored:
        return tensor.rows, tensor.placement
    return mirror(tensor), None


def register_hook(tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    forbid_replay("it registers a hook")
    target = targets_of(tensor)[-1]
    placement = tensor.placement if type(tensor) is Sharded and target is not tensor.whole else None
    site = sites.site()

    @functools.wraps(hook)
    def on_gradient(part: Any) -> Any:
        if not now.seed:
            return hook(part)
        gradient = to_true(part, placement, site)
        changed = hook(gradient)
        return to_part(gradient if changed is None else changed, placement)

    return register_plain(target, on_gradient)


def retain_grad(original: Any, tensor: Tensor) -> None:
    target = targets_of(tensor)[-1]
    has_rows = type(tensor) is Sharded and target is not tensor.whole
    forbid_replay("it keeps a gradient")
    if has_rows or target.is_leaf:
        original(target)
    if has_rows or target.is_leaf or hasattr(target, "keeps_gradient"):
        return
    target.keeps_gradient, reference, is_first = True, weakref.ref(target), True

    def keep(gradient: Tensor) -> None:
        nonlocal is_first
        if (kept := reference()) is not None:
            kept.grad = gradient.clone() if is_first or kept.grad is None else kept.grad + gradient
            is_first = False

    register_hook(target, keep)


def register_after_accumulation(original: Any, tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    """Such a hook reads `.grad`, which is whole only when the pass has ended."""
    reference = weakref.ref(tensor)

    def defer(_: Tensor) -> None:
        _deferred.append(lambda: hook(reference()))

    return original(targets_of(tensor)[-1], defer)


def run_deferred() -> None:
    with job.set_for_now(in_backward=True), torch.no_grad():
        while _deferred:
            _deferred.popleft()()


class ModuleHook(BackwardHook):
    """For register_full_backward_hook and its pre-hook."""

    def __init__(self, module: nn.Module, hooks: list[Any], pre_hooks: list[Any]) -> None:
        forbid_replay("it has a backward hook")
        # Those of the inputs, and those of the outputs.
        self.placements: list[list[Placement | None]] = []
        site = sites.site()
        super().__init__(
            module,
            [functools.partial(self.convert, hook, self.placements, site) for hook in hooks],
            [functools.partial(self.convert, hook, self.placements, site) for hook in pre_hooks],
        )

    @staticmethod
    def convert(hook: Any, placements: list[Any], site: int, module: nn.Module, *groups: Any) -> Any:
        if not now.seed:
            return hook(module, *groups)
        used = placements[-len(groups) :]
        given = [tuple(to_true(*pair, site) for pair in zip(*group)) for group in zip(groups, used)]
        changed = hook(module, *given)
        return None if changed is None else tuple(map(to_part, changed, used[0]))

    def _apply_on_tensors(self, function: Any, args: Any) -> Any:
        plain, placements = zip(*map(unwrap, args)) if args else ((), ())
        self.placements.append(list(placements))
        hooked, indices = super()._apply_on_tensors(function, plain)
        if indices is None:
            return args, None
        values = [
            value if placement is None else wrap(value, placement)
            for value, placement in zip(hooked, placements)
        ]
        return tuple(values) if type(args) is tuple else type(args)(*values), indices


def register_old_hook(original: Any, module: nn.Module, hook: Any) -> Any:
    """A module with such a hook runs whole, so all its gradients are replicated."""
    return original(
        module, functools.partial(ModuleHook.convert, hook, [itertools.repeat(None)] * 2, sites.site())
    )


def refuse_old_hook(*args: Any, **kwargs: Any) -> None:
    refuse(
        f"{sites.line()} registers a backward hook on every module's last operation, which would see one "
        "rank's part of the gradient; use register_module_full_backward_hook"
    )


def install() -> None:
    Tensor.register_hook = register_hook
    for name, function in (
        ("retain_grad", retain_grad),
        ("register_post_accumulate_grad_hook", register_after_accumulation),
    ):
        replace(Tensor, name, function)
    nn.modules.module.BackwardHook = torch.utils.hooks.BackwardHook = ModuleHook
    replace(nn.Module, "register_backward_hook", register_old_hook)
    replace(nn.modules.module, "register_module_backward_hook", refuse_old_hook)
