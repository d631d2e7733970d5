"""Runs each operation on a sharded tensor: by its rule on the rows, or else on gathered tensors."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from _hvdshim import call_sites
from _hvdshim.native import refuse
from _hvdshim.step_state import job
from _hvdshim.torch import parameters
from _hvdshim.torch.sharded import operand_check
from _hvdshim.torch.sharded.context import forbid_replay, now, unrecorded
from _hvdshim.torch.sharded.placement import Placement, cut, depth_in, is_thin
from _hvdshim.torch.sharded.tensor import Sharded, each_tensor, map_tensors, meta, mirror, shard, whole, wrap

Rule = Callable[[Any, Any, Any], Any]
RULES: dict[Any, Rule] = {}
VIEWS: set[Any] = set()  # functions with a rule whose result may alias their first argument
WRITES: set[Any] = set()  # functions with a rule that change their first argument
DESCRIBING: dict[Any, Rule] = {}  # rules that need no values, and so serve mirrored tensors too
MOST_REMEMBERED = 4096

_meta_results: dict[str, list[Tensor]] = {}  # by the call's description; empty if the operation needs data


class Miss(Exception):
    """The rule does not apply, so the operation gathers."""


def data_of(tensor: Tensor) -> Tensor:
    return tensor.data


@unrecorded
def find_depths(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Finds where one process would have the batch's dimension in memory, which decides whether `reshape`
    copies, and in which order `randn_like` draws. The rows' strides show that, unless some rank has a single
    row. Then the operation is tried on meta tensors."""
    given, results = list(each_tensor((args, kwargs))), list(each_tensor(result))
    made = [each for each in results if type(each) is Sharded and each.source is None and not each.mirrored]
    thin = (each for each in made if is_thin(each.global_shape, each.placement))
    made = [each for each in thin if not any(each is other for other in given)]
    if not made:
        return
    strides_of = {id(each): (meta(each) if type(each) is Sharded else each).stride() for each in given}

    def describe(tensor: Tensor) -> Any:
        return tensor.shape, strides_of[id(tensor)], tensor.dtype

    def without_data(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, strides_of[id(tensor)], dtype=tensor.dtype, device="meta")

    key = repr((function, map_tensors(describe, (args, kwargs))))
    if key not in _meta_results:
        if len(_meta_results) >= MOST_REMEMBERED:
            _meta_results.clear()
        try:
            meta_args, meta_kwargs = map_tensors(without_data, (args, kwargs))
            _meta_results[key] = list(each_tensor(function(*meta_args, **meta_kwargs)))
        except Exception:
            _meta_results[key] = []
    found = _meta_results[key]
    for at, tensor in enumerate(results):
        if any(tensor is each for each in made) and (found or given[0].shape == tensor.shape):
            tensor.depth = depth_in(found[at] if found else without_data(given[0]), tensor.placement.dim)


def is_alias(result: Any, tensor: Tensor) -> bool:
    return any(
        type(each) is not Sharded and each.layout == torch.strided and torch._C._is_alias_of(each, tensor)
        for each in each_tensor(result)
    )


def on_whole(function: Any, args: Any, kwargs: Any) -> Any:
    """Runs any operation on gathered tensors, as one process would."""
    taken: dict[int, tuple[Sharded, Tensor, int | None]] = {}

    def take(tensor: Any) -> Any:
        if type(tensor) is not Sharded:
            return tensor
        if id(tensor) not in taken:
            value = whole(tensor)
            taken[id(tensor)] = tensor, value, None if value is tensor.whole else value._version
        return taken[id(tensor)][1]

    if "_norm" in getattr(function, "__name__", ""):  # these write running statistics without a new version
        map_tensors(mirror, (args[1:], kwargs))
    whole_args = map_tensors(take, args)
    result = function(*whole_args, **map_tensors(take, kwargs))
    is_stale = False
    for tensor, value, version in taken.values():
        is_reshaped = value.shape != tensor.global_shape
        if version is not None and (is_reshaped or (result is not value and is_alias(result, value))):
            is_stale |= mirror(tensor, value) is not value
        elif version is not None and version != value._version:
            operand_check.note_tensor(value, tensor.numel())
            tensor.rows.copy_(cut(value, tensor.placement))
        if is_reshaped and tensor.whole is value:
            forbid_replay("it changes a shape in place")
            tensor.global_shape = tuple(value.shape)
            tensor.placement = Placement(-1, *tensor.placement[1:])  # no rule applies to the tensor any more
        result = tensor if result is value else result
    # A view's mirror comes from its base, and not from the copy just used, so the operation must run again.
    return on_whole(function, args, kwargs) if is_stale else result


def on_mirrored(rule: Rule, function: Any, args: Any, kwargs: Any) -> Any:
    """Runs a rule on mirrored tensors. Rules see only rows, which are cut from the mirrors for the call."""
    if now.alone or not job.is_here():  # no other rank would compute the rest of the result
        raise Miss
    first = args[0]
    is_first = type(first) is Sharded and bool(first.mirrored)
    if is_first and (function in WRITES or kwargs.get("inplace")):
        raise Miss

    def with_rows(tensor: Any) -> Any:
        if type(tensor) is not Sharded or not tensor.mirrored:
            return tensor
        value = mirror(tensor)
        if tensor.placement.dim < 0:
            return value
        part = wrap(cut(value, tensor.placement), tensor.placement, tensor.global_shape)
        part.whole = value
        return part

    parts = map_tensors(with_rows, args)
    result = rule(function, parts, map_tensors(with_rows, kwargs))
    if not is_first:
        return result
    if result is parts[0]:
        return first
    is_view = function in VIEWS and any(type(each) is Sharded and each.source for each in each_tensor(result))
    if not is_view:
        return result
    placements = (each.placement for each in each_tensor(result))
    return map_tensors(lambda view: shard(view, next(placements)), function(first.whole, *args[1:], **kwargs))


def survey(values: Any, others: list[Tensor]) -> int:
    """Returns a digest of the numbers among some arguments, and adds the replicated tensors to `others`."""
    digest = 0
    for value in values:
        kind = type(value)
        if kind is Sharded:
            if value.mirrored:
                others.append(value)
        elif value is None:
            pass
        elif kind is int or kind is bool:
            digest = digest * 1021 + value + 1
        elif kind is float or kind is str:
            digest = digest * 1021 + operand_check.digest_common(value)
        elif isinstance(value, Tensor):
            if not parameters.is_registered(value):
                others.append(value)
        elif kind is slice or isinstance(value, (tuple, list)):
            items = (value.start, 0, value.stop, 0, value.step) if kind is slice else value
            digest = digest * 1021 + survey(items, others)
        else:
            digest = digest * 1021 + operand_check.digest_number(value)
    return digest


def follow(rule: Rule, function: Any, args: Any, kwargs: Any) -> Any:
    """Runs a rule, and notes its operands if it applies. An operation that gathers needs no such check."""
    others: list[Tensor] = []
    given = (*args, *kwargs.values()) if kwargs else args
    digest, most, has_mirrored = survey(given, others) + operand_check.digest_name(function), 0, False
    if others:
        has_mirrored = any(type(each) is Sharded for each in others)
        most = max((each.numel() for each in each_tensor(given) if type(each) is Sharded), default=0)
    if now.alone or not job.speaks():
        return on_mirrored(rule, function, args, kwargs) if has_mirrored else rule(function, args, kwargs)
    if others:
        is_view = function in VIEWS and function is not Tensor.__getitem__
        others = [] if is_view else list(map(mirror, operand_check.read_by(function, args, kwargs, others)))
    if now.pending:  # left by a rule that has called this one
        operand_check.note_pending()
    now.pending = digest, others, most
    try:
        result = on_mirrored(rule, function, args, kwargs) if has_mirrored else rule(function, args, kwargs)
        if now.pending:
            operand_check.note_pending()
        return result
    finally:
        now.pending = None


def dispatch(function: Any, args: Any, kwargs: Any) -> Any:
    rule = RULES.get(function)
    try:
        if rule is None:
            rule = DESCRIBING.get(function)
            if rule is not None and args:
                return rule(function, args, kwargs)
        elif job.is_whole:
            pass
        # The collectives carry no tangents.
        elif args and (not kwargs or kwargs.get("out") is None) and forward_ad._current_level < 0:
            result = follow(rule, function, args, kwargs)
            is_sharded = type(result) is Sharded
            if not is_sharded or (result.source is None and is_thin(result.global_shape, result.placement)):
                find_depths(function, args, kwargs, result)
            return result
    except Miss:
        pass
    return on_whole(function, args, kwargs)


def may_lose_gradient(tensor: Sharded) -> bool:
    """A C++ autograd function runs with gradients off too, but unlike a Python one it is not intercepted."""
    return tensor.requires_grad and (torch.is_grad_enabled() or not now.recomputed)


def on_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return dispatch(function, args, kwargs or {})


def on_operator(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Reached by what skips __torch_function__, such as torch.tensor(x) and C++ extensions."""
    forbid_replay("it calls an operator from C++")
    sharded = [tensor for tensor in each_tensor((args, kwargs)) if type(tensor) is Sharded]
    if function is not torch.ops.aten.detach.default and any(map(may_lose_gradient, sharded)):
        refuse(f"{call_sites.line()} passes a batch to {function} from C++, where its gradient would be lost")
    return map_tensors(whole, on_whole(function, args, kwargs or {}))


Sharded.__torch_function__, Sharded.__torch_dispatch__ = classmethod(on_function), classmethod(on_operator)
Sharded.data = property(lambda tensor: dispatch(data_of, (tensor,), {}), Sharded._set_data)
