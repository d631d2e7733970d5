"""torch.nn.functional's losses with plain batches. Each returns its mean over the ranks."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import _reduction, functional

from _hvdshim.native import Loss, c, ok, ref
from _hvdshim.patching import leave_graph, replace
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job
from _hvdshim.torch.plain import module_call, repeated_work
from _hvdshim.torch.plain.batches import recognise
from _hvdshim.torch.tensors import allreduce, is_fake_or_wrapped, is_plain

BY_CLASS = ("cross_entropy", "nll_loss", "linear_cross_entropy")
MEAN_IS_SAFE = BY_CLASS[:2]  # their gradient is 0 even if every label is ignored

_busy: list[bool] = []  # not empty inside a loss function, which may call another


def count_terms(name: str, given: dict[str, Any], inputs: list[Tensor]) -> Any:
    """The divisor of the loss's mean, or a number in proportion to it, as a float or a tensor."""
    target, weight = given.get("target"), given.get("weight")
    if name in BY_CLASS and target is not None and not target.is_floating_point():
        ignored = given.get("ignore_index")
        counted = target != (-100 if ignored is None else ignored)
        if weight is None:
            return counted.sum()
        return (weight.detach().take(target.long() * counted).double() * counted).sum()
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return weight.detach().double().sum()
    if name == "ctc_loss":
        return float(inputs[0].shape[1] if inputs[0].dim() == 3 else 1)
    if given["reduction"] == "batchmean":
        return float(inputs[0].shape[0] if inputs[0].dim() else 1)
    return float(max(tensor.numel() for tensor in inputs[: 1 if name == "linear_cross_entropy" else 2]))


def combine(name: str, original: Any, given: dict[str, Any], own: Tensor) -> Tensor:
    inputs = [value for value in given.values() if isinstance(value, Tensor)]
    is_top_level = not job.nested and not job.in_backward
    if own.requires_grad and is_top_level and not module_call.has_run() and recognise(inputs):
        module_call.report_input(inputs, True)  # no module has run, so the model is a plain function
    is_sum = given["reduction"] == "sum"
    terms = 1.0 if is_sum else count_terms(name, given, inputs)

    def as_sum() -> Any:
        return original(**{**given, "reduction": "sum"})

    if stays_on_gpu(own):
        return settle_on_gpu(own, terms, as_sum, name in MEAN_IS_SAFE and given.get("weight") is None)
    return settle(own, terms, as_sum)


def stays_on_gpu(loss: Tensor) -> bool:
    """Whether to combine the loss on the GPU, because reading it would make the host wait."""
    return bool(loss.is_cuda and not c.policy.sums_losses)


def settle_on_gpu(own: Tensor, terms: Any, as_sum: Callable[[], Tensor], mean_is_safe: bool) -> Tensor:
    loss = Loss(has_gradient=own.requires_grad)
    if not c.loss_weigh(ref(loss)):
        return own
    if isinstance(terms, Tensor) and not mean_is_safe:  # `terms` may be 0, and reading it would wait
        own = (as_sum() / terms.where(terms != 0, 1)).to(own.dtype)
    elif not isinstance(terms, Tensor) and not terms:
        own = as_sum()
    weight = torch.zeros_like(own, dtype=torch.float64).add_(terms if loss.terms < 0 else loss.terms)
    weighted, weights = allreduce(torch.stack([(own.detach() * weight).where(weight != 0, 0), weight]))
    factor = (weight / weights).nan_to_num() / c.policy.share if loss.terms < 0 else torch.ones_like(weight)
    result = own * factor.to(own.dtype)
    result.data.copy_(weighted / weights)
    return result


def settle(own: Tensor, terms: Any, as_sum: Callable[[], Tensor]) -> Tensor:
    loss = Loss(has_gradient=own.requires_grad, value=float(own.detach()), terms=float(terms))
    if not ok(c.loss_combine(ref(loss))):
        return own
    # A mean of no terms is NaN, and its gradient may be too, so take the sum then.
    result = (own if loss.terms else as_sum()) * loss.factor
    result.data.fill_(loss.value)
    return result


def compute(name: str, signature: inspect.Signature, original: Any, *args: Any, **kwargs: Any) -> Any:
    if _busy or not job.is_here():
        return original(*args, **kwargs)
    _busy.append(True)
    try:
        own = original(*args, **kwargs)
        if isinstance(own, Tensor) and not own.dim() and is_fake_or_wrapped(own):
            leave_graph(torch.ops.aten.nll_loss.default)
        is_scalar = is_plain(own) and not own.dim()
        if not is_scalar or torch._C._get_tracing_state():
            return own
        if not (own.requires_grad or plain.divided):
            return own if job.nested or job.in_backward else repeated_work.share(own, (args, kwargs))
        given = {"reduction": "mean", **dict(zip(signature.parameters, args)), **kwargs}
        legacy = given.pop("size_average", None), given.pop("reduce", None)
        if legacy != (None, None):
            given["reduction"] = _reduction.legacy_get_string(*legacy, emit_warning=False)
        return own if given["reduction"] == "none" else combine(name, original, given, own)
    finally:
        _busy.clear()


def install() -> None:
    for name, function in list(vars(functional).items()):
        if inspect.isfunction(function) and not name.startswith("_"):
            signature = inspect.signature(function)
            if "reduction" in signature.parameters:
                replace(functional, name, functools.partial(compute, name, signature))
