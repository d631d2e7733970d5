"""Rules for elementwise operations and random draws."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from _hvdshim import randomness
from _hvdshim.native import c, refuse
from _hvdshim.torch import tensors
from _hvdshim.torch.sharded.context import SAME_DRAWS, primitive, unrecorded
from _hvdshim.torch.sharded.dispatch import WRITES
from _hvdshim.torch.sharded.placement import Placement, at_dim, cut, is_thin
from _hvdshim.torch.sharded.rules.table import NAMES, argument, broadcast, first, leader, need, rule
from _hvdshim.torch.sharded.tensor import Sharded, meta, wrap

WITH_IN_PLACE_FORM = """
    abs absolute acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not
    bitwise_or bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh deg2rad digamma div divide
    eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmod frac ge greater greater_equal gt hypot le lerp
    less less_equal lgamma log log10 log1p log2 logical_and logical_not logical_or logical_xor logit lt
    masked_fill mul multiply nan_to_num ne neg negative not_equal pow rad2deg reciprocal relu remainder
    round rsqrt sgn sigmoid sign sin sinc sinh sqrt square sub subtract tan tanh true_divide trunc xlogy
"""
OTHERS = """
    clone complex fmax fmin isclose isfinite isinf isnan isneginf isposinf logaddexp maximum minimum polar
    rsub signbit fill_ zero_ copy_
"""
OPERATORS = "add sub mul div truediv floordiv mod pow and or xor"
ACTIVATIONS = """
    relu relu_ relu6 elu elu_ selu celu gelu silu mish leaky_relu leaky_relu_ softplus softsign softshrink
    hardshrink tanhshrink hardtanh hardtanh_ hardswish hardsigmoid logsigmoid threshold
"""


@rule(" ".join(f"{name} {name}_" for name in WITH_IN_PLACE_FORM.split()))
@rule(" ".join(f"T.__{name}__ T.__r{name}__ T.__i{name}__" for name in OPERATORS.split()))
@rule("T.__neg__ T.__abs__ T.__invert__ T.__eq__ T.__ne__ T.__lt__ T.__le__ T.__gt__ T.__ge__")
@rule(" ".join(f"F.{name}" for name in ACTIVATIONS.split()))
@rule(OTHERS)
def pointwise(function: Any, args: Any, kwargs: Any) -> Any:
    x = args[0]
    if type(x) is not Sharded or x.whole is not None:
        need(function not in WRITES)
        x = leader((*args, *kwargs.values()))
    placement, shape = x.placement, x.global_shape
    from_end, length = len(shape) - placement.dim, shape[placement.dim]
    parts = [x.rows if value is x else broadcast(value, placement, from_end, length) for value in args]
    if kwargs:
        kwargs = {key: broadcast(value, placement, from_end, length) for key, value in kwargs.items()}
    rows = function(*parts, **kwargs)
    if rows is x.rows:
        return x
    if not isinstance(rows, Tensor):
        return rows  # NotImplemented, or an answer for an operand that is no number
    return wrap(rows, at_dim(placement, rows.dim() - from_end))


@rule("where")
def where(function: Any, args: Any, kwargs: Any) -> Any:
    need(len(args) + len(kwargs) == 3)
    return pointwise(function, args, kwargs)


@rule("T.to T.type T.float T.double T.half T.bfloat16 T.long T.int T.short T.bool T.byte T.cpu T.cuda")
@rule("T.contiguous T.pin_memory")
def convert(function: Any, args: Any, kwargs: Any) -> Any:
    x = args[0]
    # A second tensor gives only its type and device.
    rows = function(*(value.rows if type(value) is Sharded else value for value in args), **kwargs)
    if type(x) is not Sharded or not isinstance(rows, Tensor):
        return rows
    # The rows alone do not show whether one process would copy.
    if NAMES[function] == "contiguous" and (x.whole is not None or is_thin(x.global_shape, x.placement)):
        if meta(x).is_contiguous(memory_format=kwargs.get("memory_format", torch.contiguous_format)):
            return x
        rows = rows.clone() if rows is x.rows else rows
    return x if rows is x.rows else wrap(rows, x.placement, x.global_shape)


@primitive
def draw_whole(function: Any, form: Any, placement: Placement, args: Any, kwargs: Any) -> Tensor:
    shape, strides, dtype, device = form
    like = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    return cut(function(like, *args, **kwargs), placement).clone()


@unrecorded
def form_of(x: Sharded) -> tuple[Any, ...]:
    """Shape, strides, type and device for a whole draw. Draws follow the order in memory."""
    return x.global_shape, torch.empty_like(meta(x)).stride(), x.dtype, x.device


def draw_mask(like: Tensor, probability: float) -> Tensor:
    return functional.dropout(like.fill_(1), probability)


@rule("torch.rand_like torch.randn_like torch.randint_like T.normal_ T.uniform_ T.exponential_ T.bernoulli_")
def draw(function: Any, args: Any, kwargs: Any) -> Any:
    """Draws the whole tensor from the shared stream, as one process would, and keeps this rank's rows."""
    x = first(args)
    need(not any(isinstance(value, Tensor) for value in (*args[1:], *kwargs.values())))
    need(not kwargs.get("requires_grad"))
    rows = draw_whole(function, form_of(x), x.placement, args[1:], kwargs)
    if function not in WRITES:
        return wrap(rows, x.placement, x.global_shape)
    x.rows.copy_(rows)
    return x


@rule("torch.zeros_like torch.ones_like torch.full_like torch.empty_like")
def fill_like(function: Any, args: Any, kwargs: Any) -> Any:
    result = pointwise(function, (first(args), *args[1:]), kwargs)
    return result.requires_grad_() if kwargs.get("requires_grad") else result


@primitive
def with_own_stream(function: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Draws from this rank's stream. The shared stream seeds it, so restoring that repeats the draws."""
    if device.type == "cuda" and tensors.is_capturing():
        refuse("the program captures dropout in a CUDA graph, whose replays would all draw one mask")
    seed = int(torch.empty((), dtype=torch.int64, device="cpu").random_()) + c.policy.rank
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    state = generator.get_state()
    randomness.seed_own(generator, seed)
    try:
        return function(*args, **kwargs)
    finally:
        randomness.restore(generator, state)


def dropping(probability: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function that contains dropout with the given probability."""
    if not probability:
        return function(*args, **kwargs)
    need(not SAME_DRAWS)
    return with_own_stream(function, args[0].device, args, kwargs)


@rule("F.dropout F.alpha_dropout F.dropout1d F.dropout2d F.dropout3d F.feature_alpha_dropout torch.dropout")
def dropout(function: Any, args: Any, kwargs: Any) -> Any:
    x = first(args)
    if NAMES[function] not in ("dropout", "alpha_dropout"):
        need(x.placement[:2] == (0, 1))  # one draw covers a whole channel
    drops = argument(args, kwargs, 1, "p") and argument(args, kwargs, 2, "training", kwargs.get("train"))
    if drops and SAME_DRAWS and function is functional.dropout:
        mask = draw_whole(draw_mask, form_of(x), x.placement, (kwargs["p"],), {})
        return x.mul_(wrap(mask, x.placement)) if kwargs["inplace"] else x * wrap(mask, x.placement)
    rows = dropping(drops, function, (x.rows, *args[1:]), kwargs)
    return x if rows is x.rows else wrap(rows, x.placement, x.global_shape)
