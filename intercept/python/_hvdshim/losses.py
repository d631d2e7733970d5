"""torch.nn.functional's losses, which the loss modules call: each gives the value for the whole batch."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import _reduction, functional

from _hvdshim import model, total
from _hvdshim.batches import recognise
from _hvdshim.native import Loss, c, ok, ref
from _hvdshim.state import call_site, job, leave_graph, replace
from _hvdshim.tensors import digest, is_plain, is_stand_in
from _hvdshim.terms import ROOT, TOTAL

DIGESTED_BYTES = 4096
BY_CLASS = ("cross_entropy", "nll_loss", "linear_cross_entropy")

_busy: list[bool] = []  # one loss function may call another


def count_terms(name: str, given: dict[str, Any], inputs: list[Tensor]) -> float:
    """What the mean divides by, or something in proportion to it."""
    target, weight = given.get("target"), given.get("weight")
    if name in BY_CLASS and target is not None and not target.is_floating_point():
        ignored = given.get("ignore_index")
        counted = target != (-100 if ignored is None else ignored)
        return float(
            counted.sum() if weight is None else weight.detach()[target[counted].long()].double().sum()
        )
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return float(weight.detach().double().sum())
    if name == "ctc_loss":
        return float(inputs[0].shape[1] if inputs[0].dim() == 3 else 1)
    if given["reduction"] == "batchmean":
        return float(inputs[0].shape[0] if inputs[0].dim() else 1)
    return float(max(tensor.numel() for tensor in inputs[: 1 if name == "linear_cross_entropy" else 2]))


def combine(name: str, original: Any, given: dict[str, Any], own: Tensor) -> Tensor:
    inputs = [value for value in given.values() if isinstance(value, Tensor)]
    if (
        own.requires_grad
        and not job.nested
        and not job.in_backward
        and not model.has_run()
        and recognise(inputs)
    ):
        model.report_input(inputs, True)  # the model is a plain function
    is_sum, terms = given["reduction"] == "sum", count_terms(name, given, inputs)
    rows = len(inputs[0]) if inputs[0].dim() else 0
    loss = Loss(
        is_sum,
        own.requires_grad,
        rows,
        call_site() if is_sum else 0,
        digest(inputs, DIGESTED_BYTES),
        float(own.detach()),
        terms,
    )
    return settle(own, loss, {rows, inputs[0].numel()}, lambda: original(**{**given, "reduction": "sum"}))


def settle(own: Tensor, loss: Loss, sizes: set[float], as_sum: Callable[[], Tensor]) -> Tensor:
    result = own
    if ok(c.loss_combine(ref(loss))):
        if not loss.terms and not loss.is_sum:  # the mean of nothing is NaN, and so might its gradient be
            own = as_sum()
        result = own * loss.factor
        result.data.fill_(loss.value)
        if result.requires_grad:
            result.grad_fn.metadata.update({ROOT: loss.root, **({TOTAL: True} if loss.is_total else {})})
        if result.requires_grad and c.policy.sums_losses:
            result.register_hook(lambda gradient: c.loss_counted(float(gradient) / job.root * loss.value))
    if loss.is_total and result.requires_grad:
        return total.wrap(result, result.clone(), {loss.terms}, sizes)
    return result


def compute(name: str, signature: inspect.Signature, original: Any, *args: Any, **kwargs: Any) -> Any:
    if _busy or not job.is_here():
        return original(*args, **kwargs)
    _busy.append(True)
    try:
        own = original(*args, **kwargs)
        if isinstance(own, Tensor) and not own.dim() and is_stand_in(own):
            leave_graph(torch.ops.aten.nll_loss.default)
        if (
            not is_plain(own)
            or own.dim()
            or not (own.requires_grad or job.divided)
            or torch._C._get_tracing_state()
        ):
            return own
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
