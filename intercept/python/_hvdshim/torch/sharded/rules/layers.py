"""Rules for the functions behind torch.nn's layers."""

from __future__ import annotations

import functools
import math
from typing import Any

from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.native import c
from _hvdshim.torch import batchnorm
from _hvdshim.torch.sharded import collectives
from _hvdshim.torch.sharded.context import primitive
from _hvdshim.torch.sharded.placement import at_dim
from _hvdshim.torch.sharded.rules.pointwise import dropping
from _hvdshim.torch.sharded.rules.table import (
    NAMES,
    argument,
    broadcast,
    divided_along,
    first,
    leader,
    need,
    replicated,
    rule,
)
from _hvdshim.torch.sharded.tensor import Sharded, fit, map_tensors, whole, wrap

# "#" stands for the number of spatial dimensions. A sample has those, and its channels.
SPATIAL = """F.conv#d F.conv_transpose#d F.max_pool#d F.max_pool#d_with_indices F.avg_pool#d
    F.adaptive_avg_pool#d F.adaptive_max_pool#d"""

# How many trailing dimensions one sample has. 0 means that the layer needs the batch in dimension 0.
SAMPLE_DIMS = {
    "F.linear": 1,
    "tril triu": 2,
    "F.pixel_shuffle F.pixel_unshuffle F.unfold": 3,
    **{SPATIAL.replace("#", str(dims)): dims + 1 for dims in (1, 2, 3)},
    "F.group_norm F.interpolate F.prelu F.local_response_norm": 0,
}


def on_samples(dims: int, function: Any, args: Any, kwargs: Any) -> Any:
    x = first(args)
    placement, batch_dims = x.placement, len(x.global_shape) - dims if dims else 1
    if placement.dim >= batch_dims:
        need(batch_dims > 0)
        placement = divided_along(x, 0)
    need(len(x.global_shape) > 1)
    rest, kwargs = replicated(args[1:], kwargs)
    rows = fit(x, placement)
    result = function(rows, *rest, **kwargs)
    return x if result is x.rows else map_tensors(lambda each: wrap(each, placement), result)


for _names, _dims in SAMPLE_DIMS.items():
    rule(_names)(functools.partial(on_samples, _dims))


@rule("F.layer_norm F.rms_norm torch.layer_norm")
def layer_norm(function: Any, args: Any, kwargs: Any) -> Any:
    shape = argument(args, kwargs, 1, "normalized_shape")
    need(isinstance(shape, (tuple, list)) and shape)
    return on_samples(len(shape), function, args, kwargs)


@rule("F.pad")
def pad(function: Any, args: Any, kwargs: Any) -> Any:
    widths = argument(args, kwargs, 1, "pad")
    need(widths and all(type(width) is int for width in widths))
    return on_samples(len(widths) // 2, function, args, kwargs)


@rule("F.instance_norm")
def instance_norm(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) == 1 and (kwargs["running_mean"] is None or not kwargs["use_input_stats"]))
    return on_samples(0, function, args, kwargs)


@rule("F.embedding F.one_hot")
def embedding(function: Any, args: Any, kwargs: Any) -> Any:
    x = first(args)
    if NAMES[function] == "one_hot":
        classes = argument(args, kwargs, 1, "num_classes", -1)
        need(type(classes) is int and classes > 0)  # otherwise one_hot infers it from all rows
    need(kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq"))
    rest, kwargs = replicated(args[1:], kwargs)
    return wrap(function(x.rows, *rest, **kwargs), x.placement)


@rule("F.grid_sample F.bilinear")
def paired_samples(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) >= 2 and args[0].dim() > 1 and len(args[0]) == len(args[1]))
    placement = divided_along(leader(args[:2]), 0)
    rest, kwargs = replicated(args[2:], kwargs)
    return wrap(function(fit(args[0], placement), fit(args[1], placement), *rest, **kwargs), placement)


@primitive
def synchronised_norm(rows: Tensor, state: Any, momentum: float, eps: float, site: int) -> Tensor:
    collectives.begin(rows)
    c.site_enter(site)
    running_mean, running_var, weight, bias = state
    return batchnorm.normalise(rows, running_mean, running_var, weight, bias, momentum, eps)


@rule("F.batch_norm")
def batch_norm(function: Any, args: Any, kwargs: Any) -> Any:
    x = first(args)
    need(len(args) == 3 and len(x.global_shape) > 1 and math.prod(x.global_shape))
    state = (*args[1:], kwargs["weight"], kwargs["bias"])
    need(not any(type(value) is Sharded for value in state))
    placement = x.placement if x.placement.dim != 1 else divided_along(x, 0)
    rows = fit(x, placement)
    if kwargs["training"] and c.policy.sync_norm:
        result = synchronised_norm(rows, state, kwargs["momentum"], kwargs["eps"], call_sites.site())
        return wrap(result, placement)
    return wrap(function(rows, *args[1:], **kwargs), placement)


@rule("F.scaled_dot_product_attention")
def attention(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) >= 3 and args[0].dim() >= 3 and all(tensor.dim() == args[0].dim() for tensor in args[:3]))
    query = args[0]
    need(query.dim() > 3 or not kwargs.get("enable_gqa"))
    need(all(each.dim() <= query.dim() for each in (*args, *kwargs.values()) if isinstance(each, Tensor)))
    placement = divided_along(query, 0)
    parts = [broadcast(value, placement, query.dim(), len(query)) for value in args]
    options = {key: broadcast(value, placement, query.dim(), len(query)) for key, value in kwargs.items()}
    return wrap(dropping(argument(args, kwargs, 4, "dropout_p"), function, parts, options), placement)


@rule("F.multi_head_attention_forward")
def multi_head_attention(function: Any, args: Any, kwargs: Any) -> Any:
    query, heads, mask, padding = args[0], args[4], kwargs["attn_mask"], kwargs["key_padding_mask"]
    need(all(tensor.dim() == 3 and tensor.shape[1] == query.shape[1] for tensor in args[:3]))
    need(kwargs["static_k"] is None and kwargs["static_v"] is None)
    need(mask is None or mask.dim() == 2 or len(mask) == query.shape[1] * heads)
    need(padding is None or len(padding) == query.shape[1])
    placement = divided_along(query, 1)
    by_sample = at_dim(placement, 0)
    # PyTorch projects query, key and value at once if they are one tensor, so keep them identical.
    parts = {id(tensor): tensor for tensor in args[:3]}
    parts = {key: fit(tensor, placement) for key, tensor in parts.items()}
    rest, options = replicated(args[3:], {**kwargs, "attn_mask": None, "key_padding_mask": None})
    options["attn_mask"] = whole(mask) if mask is None or mask.dim() == 2 else fit(mask, by_sample)
    options["key_padding_mask"] = None if padding is None else fit(padding, by_sample)
    given = [*(parts[id(tensor)] for tensor in args[:3]), *rest]
    out, weights = dropping(args[10] and kwargs["training"], function, given, options)
    return wrap(out, placement), None if weights is None else wrap(weights, by_sample)


@rule("torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu")
def recurrent(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) == 9 and type(args[3]) is bool)  # not a packed sequence
    placement = divided_along(args[0], 0 if args[8] else 1)
    of_state = at_dim(placement, 1)
    given = (
        fit(args[0], placement),
        map_tensors(lambda state: fit(state, of_state).contiguous(), args[1]),
        *map_tensors(whole, args[2:]),
    )
    out, *states = dropping(args[5] and args[6], function, given, {})
    return (wrap(out, placement), *(wrap(state, of_state) for state in states))


@rule("torch.lstm_cell torch.gru_cell torch.rnn_tanh_cell torch.rnn_relu_cell")
def recurrent_cell(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) > 2 and not kwargs)
    placement = divided_along(args[0], 0)
    inputs = map_tensors(lambda tensor: fit(tensor, placement), args[:2])
    result = function(*inputs, *map_tensors(whole, args[2:]))
    return map_tensors(lambda rows: wrap(rows, placement), result)
