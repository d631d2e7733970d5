"""Rules for operations that need no values of a tensor, and for those that hand out its memory."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from _hvdshim.torch.sharded.rules.table import NAMES, first, need, rule
from _hvdshim.torch.sharded.tensor import Sharded, holder_of, map_tensors, meta, mirror


@rule(
    "is_floating_point is_complex is_signed is_inference T.element_size T.get_device T.is_pinned",
    describes=True,
)
@rule("T.new_zeros T.new_ones T.new_full T.new_empty T.new_tensor T.new T.record_stream", describes=True)
def by_type(function: Any, args: Any, kwargs: Any) -> Any:
    need(not any(type(value) is Sharded for value in (*args[1:], *kwargs.values())))
    return function(first(args).rows, *args[1:], **kwargs)


@rule("T.is_contiguous T.stride T.storage_offset torch.numel", describes=True)
def by_strides(function: Any, args: Any, kwargs: Any) -> Any:
    return function(meta(first(args)), *args[1:], **kwargs)


@rule("T.view_as T.reshape_as T.expand_as T.type_as", describes=True)
def like_another(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) == 2)
    x, other = args
    if NAMES[function] == "type_as":
        return x.to(other.device, other.dtype)
    return getattr(x, NAMES[function][: -len("_as")])(other.shape)


@rule("T.detach_", describes=True)
def detach_in_place(function: Any, args: Any, kwargs: Any) -> Any:
    x = first(args)
    if x.mirrored:
        mirror(x).detach_()
        x.rows = x.whole
    else:
        x.rows = holder_of(x).detach()
    return x


@rule(
    "T.numpy T.__array__ T.__dlpack__ T.data_ptr T.untyped_storage T.storage T.share_memory_", describes=True
)
@rule("T.set_ T.apply_ T.as_strided torch.as_strided", describes=True)
def hand_out(function: Any, args: Any, kwargs: Any) -> Any:
    """Mirrors the tensor, because the caller may keep the memory and write to it unseen."""
    result = function(*map_tensors(mirror, args), **map_tensors(mirror, kwargs))
    is_same = type(args[0]) is Sharded and isinstance(result, Tensor) and result is args[0].whole
    return args[0] if is_same and result.shape == args[0].shape else result
