"""Calls of modules: a replicated batch is sharded as it enters one."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from _hvdshim import buffers, parameters, sites, tensors
from _hvdshim.native import c
from _hvdshim.state import forgetting, job, replace, transparent
from _hvdshim.torch import lockstep, native
from _hvdshim.torch.context import forbid_replay, now, unrecorded
from _hvdshim.torch.functions import run_whole
from _hvdshim.torch.placement import Placement, even
from _hvdshim.torch.sharded import Sharded, map_tensors, shard, whole

_call = nn.Module.__call__
_adopted: dict[int, weakref.ref[nn.Module]] = {}
_is_stock: dict[type, bool] = {}


def adopt(module: nn.Module) -> None:
    """Gives all ranks rank 0's weights, before their rows are first combined."""
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    trains = torch.is_grad_enabled()
    c.site_enter(sites.site())
    with torch.inference_mode(False):
        parameters.adopt(
            (each for each in module.parameters() if each.is_leaf and (trains or tensors.is_plain(each))),
            names=names,
        )
        buffers.adopt(module)
    _adopted[id(module)] = forgetting(_adopted, module)


@unrecorded
def rows_of(value: Any) -> int:
    """Of a replicated tensor that could be a batch, or else 0."""
    if type(value) is not Tensor or not value.dim() or not tensors.is_plain(value):
        return 0
    # Inside a model, most tensors without rows are positions, masks and weights.
    rows = len(value)
    return (
        rows
        if not now.rows or (rows == now.rows and (value.dim() > 1 or not value.is_floating_point()))
        else 0
    )


def shard_inputs(args: Any, kwargs: Any) -> tuple[Any, Any, int]:
    """Any choice of tensors and of dimension is right. A bad one is only slow."""
    given = (*args, *kwargs.values())
    for value in given:
        if type(value) is Sharded:
            return args, kwargs, now.rows or value.global_shape[value.placement.dim]
    rows = next(filter(None, map(rows_of, given)), 0)
    split = even(rows) if rows and lockstep.may_shard() else None
    if split is None:
        if 0 < rows < c.policy.size and not now.rows:
            c.feed_obstacle(b"a batch has fewer samples than there are ranks")
        return args, kwargs, now.rows
    if not now.rows:
        lockstep.note_input(given, rows, rows // split.total * split.own)
    made: dict[int, Tensor] = {}

    def take(value: Any) -> Any:
        if rows_of(value) == rows and id(value) not in made:
            made[id(value)] = shard(value, Placement(0, 1, split))
        return made.get(id(value), value)

    # Containers are left as they are, because the module may change them for its caller.
    return tuple(map(take, args)), {key: take(value) for key, value in kwargs.items()}, rows


def count_work(result: Any) -> None:
    out = result[0] if type(result) is tuple and result else result
    if isinstance(out, Tensor) and not out.is_nested:
        count = out.numel()
        now.work += count
        now.divided_work += count * (type(out) is Sharded and not out.mirrored)


def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
    before, has_rows = now.rows, bool(args) and type(args[0]) is Sharded
    if not (has_rows and before):
        args, kwargs, now.rows = shard_inputs(args, kwargs)
        has_rows = any(type(value) is Sharded for value in (*args, *kwargs.values()))
    kind = type(module)
    is_stock = _is_stock.get(kind)
    if is_stock is None:
        is_stock = _is_stock[kind] = kind.__module__.startswith("torch.nn.")
    try:
        # One layer is one operation, which a replay would not make faster.
        if has_rows and now.recorder is None and (module._modules or not is_stock):
            return native.call(run, module, args, kwargs)
        return run(module, *args, **kwargs)
    finally:
        now.rows = before


def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = _call(module, *args, **kwargs)
    if module._parameters:
        count_work(result)
    return result


def is_traced(args: Any) -> bool:
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    is_fake = any(
        isinstance(each, Tensor) and type(each) is not Sharded and tensors.is_stand_in(each) for each in args
    )
    return bool(is_transformed or is_fake or torch._C._get_tracing_state())


def enter_outermost(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if is_traced(args):
        with job.set_for_now(nested=True):
            return _call(module, *args, **kwargs)
    # A mode of the program's own may count the operations, and tangents cannot pass a collective.
    if torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return run_whole(_call, module, *args, **kwargs)
    lockstep.meet()
    if id(module) not in _adopted and not job.in_backward and lockstep.may_shard():
        adopt(module)
    now.in_module = True
    try:
        return enter(module, args, kwargs)
    finally:
        now.in_module = False
        c.shards_note_work(now.work, now.divided_work)
        now.work = now.divided_work = 0


@transparent
def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Hooks would end up in the program's pickles."""
    if self._backward_hooks and not self._is_full_backward_hook and not job.nested:
        return run_whole(_call, self, *args, **kwargs)  # the hook sits on its last operation
    if (
        job.nested
        or job.thread != threading.get_ident()
        or not (self._parameters or self._modules or self._buffers)
    ):
        return _call(self, *args, **kwargs)
    return enter(self, args, kwargs) if now.in_module else enter_outermost(self, args, kwargs)


def encode(
    original: Any,
    encoder: Any,
    src: Any,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Its fast path for evaluation writes zeros where the input is padded, and takes only plain tensors."""
    given = (src, mask, src_key_padding_mask, *args)
    if src_key_padding_mask is None or encoder.training or torch.is_grad_enabled() or not job.is_here():
        return original(encoder, *given, **kwargs)
    forbid_replay("it depends on PyTorch's fast path")
    given = map_tensors(whole, given)
    with job.set_for_now(nested=True), torch._C.DisableTorchFunction(), _disable_current_modes():
        return original(encoder, *given, **kwargs)


def install() -> None:
    nn.Module.__call__ = call
    replace(nn.TransformerEncoder, "forward", encode)
