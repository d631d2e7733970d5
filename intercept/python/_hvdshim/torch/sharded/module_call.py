"""Module calls with sharded tensors. A replicated batch is sharded as it enters a module."""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from _hvdshim import call_sites, threads
from _hvdshim.native import c, note_not_sharded, ok
from _hvdshim.patching import replace, transparent
from _hvdshim.step_state import job
from _hvdshim.torch import buffers, parameters, tensors
from _hvdshim.torch.sharded import replay, replica_sync
from _hvdshim.torch.sharded.autograd_functions import run_whole
from _hvdshim.torch.sharded.context import forbid_replay, now, unrecorded
from _hvdshim.torch.sharded.placement import Placement, even
from _hvdshim.torch.sharded.rules.table import argument
from _hvdshim.torch.sharded.tensor import Sharded, map_tensors, shard, whole
from _hvdshim.weak_tables import forgetting

_call = nn.Module.__call__
_registered: dict[int, weakref.ref[nn.Module]] = {}
_is_stock: dict[type, bool] = {}


def register(module: nn.Module) -> None:
    """Gives all ranks rank 0's weights, before their rows are first combined."""
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    trains = torch.is_grad_enabled()
    found = (each for each in module.parameters() if each.is_leaf and (trains or tensors.is_plain(each)))
    c.site_enter(call_sites.site())
    with torch.inference_mode(False):
        parameters.register(found, names=names)
        buffers.register(module)
    _registered[id(module)] = forgetting(_registered, module)


@unrecorded
def rows_of(value: Any) -> int:
    """The length of a replicated tensor that could be a batch, and otherwise 0."""
    if type(value) is not Tensor or not value.dim() or not tensors.is_plain(value):
        return 0
    # Inside a model, most unsharded tensors are positions, masks and weights.
    rows = len(value)
    is_batch = not now.rows or (rows == now.rows and (value.dim() > 1 or not value.is_floating_point()))
    return rows if is_batch else 0


def shard_inputs(args: Any, kwargs: Any) -> tuple[Any, Any, int]:
    """Shards the arguments that look like a batch. Any choice is correct, and a bad one is only slow."""
    given = (*args, *kwargs.values())
    for value in given:
        if type(value) is Sharded:
            return args, kwargs, now.rows or value.global_shape[value.placement.dim]
    rows = next(filter(None, map(rows_of, given)), 0)
    split = even(rows) if rows and replica_sync.may_shard() else None
    if split is None:
        if 0 < rows < c.policy.size and not now.rows:
            note_not_sharded("a batch has fewer samples than there are ranks")
        return args, kwargs, now.rows
    if not now.rows:
        batch = [value for value in given if rows_of(value) == rows]
        if not replica_sync.accept_input(batch, rows, rows // split.total * split.own):
            return args, kwargs, 0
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
        # A single stock layer is one operation, which a replay would not make faster.
        if has_rows and now.recorder is None and (module._modules or not is_stock):
            return replay.call(run, module, args, kwargs)
        return run(module, *args, **kwargs)
    finally:
        now.rows = before


def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = _call(module, *args, **kwargs)
    if module._parameters:
        count_work(result)
    return result


def enter_outermost(module: nn.Module, args: Any, kwargs: Any) -> Any:
    if tensors.is_traced(args):
        with job.set_for_now(nested=True):
            return _call(module, *args, **kwargs)
    # The program's own dispatch mode may count operations, and tangents cannot pass a collective.
    if torch._C._len_torch_dispatch_stack() or forward_ad._current_level >= 0:
        return run_whole(_call, module, *args, **kwargs)
    if not threads.may_divide():
        return _call(module, *args, **kwargs)
    replica_sync.meet()
    if id(module) not in _registered and not job.in_backward and replica_sync.may_shard():
        if not replica_sync.share_a_stream():
            return _call(module, *args, **kwargs)
        register(module)
    now.in_module = True
    try:
        return enter(module, args, kwargs)
    finally:
        now.in_module = False
        if now.is_holding:
            now.is_holding = False
            ok(c.operands_release())
        c.shards_note_work(now.work, now.divided_work)
        now.work = now.divided_work = 0


@transparent
def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces Module.__call__, because module hooks would end up in the program's pickles."""
    if self._backward_hooks and not self._is_full_backward_hook and not job.nested:
        return run_whole(_call, self, *args, **kwargs)  # an old-style hook sits on the last operation
    if (
        job.nested
        or job.is_whole
        or not (self._parameters or self._modules or self._buffers)
        or (job.thread != threading.get_ident() and not replica_sync.take_over())
    ):
        return _call(self, *args, **kwargs)
    return enter(self, args, kwargs) if now.in_module else enter_outermost(self, args, kwargs)


def encode(original: Any, encoder: Any, *args: Any, **kwargs: Any) -> Any:
    """TransformerEncoder's fast path for evaluation zeroes padded positions, and takes only plain tensors."""
    padding = argument(args, kwargs, 2, "src_key_padding_mask")
    if padding is None or encoder.training or torch.is_grad_enabled() or not job.is_here():
        return original(encoder, *args, **kwargs)
    forbid_replay("it depends on PyTorch's fast path")
    args, kwargs = map_tensors(whole, (args, kwargs))
    with job.set_for_now(nested=True), torch._C.DisableTorchFunction(), _disable_current_modes():
        return original(encoder, *args, **kwargs)


def install() -> None:
    nn.Module.__call__ = call
    replace(nn.TransformerEncoder, "forward", encode)
