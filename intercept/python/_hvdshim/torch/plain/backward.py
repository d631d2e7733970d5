"""A backward pass through the reducer, and torch.autograd's functions where each rank has plain batches."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim import buffers, gpus, gradients, model, parameters, survey, tensors
from _hvdshim.gradients import Exchange
from _hvdshim.losses import stays_on_gpu
from _hvdshim.native import (
    CLOSES,
    DUE_SURVEY,
    DUE_WEIGHTS,
    LOCAL,
    OPENS,
    REDUCES,
    SLICE,
    Pass,
    c,
    ok,
    ref,
    refuse,
    refuse_second_order,
)
from _hvdshim.state import call_site, job, replace

unseen_parameters: list[Any] = []  # weak references to what optimizers have been given
recent: list[Tensor] = []  # the parameters of the last pass
_abandoned: list[Exchange] = []  # the library may still write to their gradients


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def digest_weights() -> int:
    """Older parameters are left out, because the garbage collector may have taken them on some ranks."""
    return tensors.digest(recent)


def join() -> None:
    if not job.is_here():
        refuse("the program runs backward in another thread than the main one, which cannot be followed")
    ok(c.replica_join())
    parameters.adopt(
        (tensor for reference in unseen_parameters if (tensor := reference()) is not None), loose=True
    )
    unseen_parameters.clear()


def describe() -> Pass:
    weights_digest = digest_weights() if c.step_due() & DUE_WEIGHTS else 0
    plan = Pass(call_site(), parameters.shapes_digest, weights_digest, job.sample_digest)
    job.sample_digest = 0
    return plan


def describe_plain(outputs: list[Any], given: list[Any]) -> Pass:
    join()
    if c.step_due() & DUE_SURVEY:
        survey.run(outputs)
    plan = describe()
    plan.from_scalar = all(gradient is None or gradient.numel() == 1 for gradient in given)
    plan.loss = float(outputs[0].detach()) if is_loss(outputs) and not stays_on_gpu(outputs[0]) else 0
    return plan


def is_loss(outputs: list[Any]) -> bool:
    first = outputs[0]
    return len(outputs) == 1 and tensors.is_plain(first) and first.numel() == 1 and first.is_floating_point()


def weighted(outputs: list[Any], given: list[Any], factor: float) -> list[Any]:
    def scale(output: Any, gradient: Any) -> Any:
        if gradient is not None:
            return gradient * factor
        return torch.full_like(output, factor) if isinstance(output, Tensor) and output.numel() == 1 else None

    return given if factor == 1 else [scale(*pair) for pair in zip(outputs, given)]


def unpack(outputs: Any, given: Any) -> tuple[list[Any], list[Any]]:
    outputs = as_list(outputs)
    return outputs, [None] * len(outputs) if given is None else as_list(given)


def is_ours(outputs: list[Any]) -> bool:
    """Not a pass inside another, or one that tracing makes. What has no graph is left to raise its error."""
    nested = job.in_backward and (job.is_here() or torch._C._current_graph_task_id() >= 0)
    real = all(
        not isinstance(output, Tensor) or (output.requires_grad and not tensors.is_stand_in(output))
        for output in outputs
    )
    return bool(job.thread and outputs and real and not nested)


@contextlib.contextmanager
def in_backward() -> Iterator[None]:
    outermost = job.is_here() and not job.in_backward
    job.in_backward |= outermost
    try:
        with gpus.in_this_thread():
            yield
    finally:
        job.in_backward = job.in_backward and not outermost


def end_pass(plan: Pass, outputs: list[Any]) -> None:
    own_loss = plan.loss
    if plan.divided:
        buffers.average(plan.share)
    ok(c.step_backward_end(ref(plan)))
    if is_loss(outputs) and stays_on_gpu(loss := outputs[0].data):
        loss.copy_(
            tensors.add_up(loss.double() * plan.share if plan.share else torch.zeros_like(loss).double())
        )
    elif is_loss(outputs) and plan.loss != own_loss:
        outputs[0].data.fill_(plan.loss)
    model.note_backward()
    job.passes += 1
    job.divided_passes += plan.divided


def carry_over(factor: float) -> None:
    for reference in parameters.references:
        if (parameter := reference()) is not None and parameter.grad is not None:
            parameter.grad.mul_(factor)


def finish(exchange: Exchange) -> None:
    exchange.finish()
    recent[:] = [exchange.parameters[index] for index in sorted(set(exchange.summed))] or recent


@contextlib.contextmanager
def exchanging(plan: Pass) -> Iterator[None]:
    """Around autograd's pass. The gradients are whole afterwards, unless the pass's role defers that."""
    if plan.role == OPENS:
        carry_over(plan.carry)
    exchange = Exchange(plan, True, plan.role == REDUCES) if plan.role in (REDUCES, CLOSES) else None
    try:
        gradients.current[:] = [exchange] if exchange else []
        job.is_reducing = True
        with in_backward():
            yield
        if exchange:
            finish(exchange)
    except BaseException:
        c.replica_refuse(None)
        if exchange:
            exchange.restore()
            _abandoned.append(exchange)
        raise
    finally:
        job.is_reducing = False
        gradients.current.clear()


def backward(original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    outputs, given = unpack(tensors, kwargs.pop("grad_variables", grad_tensors))
    if not is_ours(outputs):
        original(outputs, given, *args, **kwargs)
        return
    plan = describe_plain(outputs, given)
    ok(c.step_backward(ref(plan)))
    job.set_divided(plan.divided)
    with exchanging(plan):
        original(outputs, weighted(outputs, given, plan.root), *args, **kwargs)
    if plan.role == LOCAL:
        recent[:] = [
            tensor
            for known in parameters.references
            if (tensor := known()) is not None and tensor.grad is not None
        ]
    end_pass(plan, outputs)


def flush() -> None:
    """The program needs its gradients before backward_passes_per_step passes have run."""
    plan = Pass()
    if job.is_here() and c.step_flush(ref(plan)):
        finish(Exchange(plan, False, False))


def add_up_returned(gradient: Any, parameter: Tensor, plan: Pass) -> Any:
    if not tensors.add_up(torch.tensor(int(gradient is not None), device="cpu")):
        return None
    own = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
    return tensors.add_up(own * plan.before_sum).mul_(plan.after_sum)


def is_fast_weight(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or tensor.is_leaf or not tensor.dim() or c.is_slice_size(len(tensor)):
        return False
    return any(getattr(known(), "shape", None) == tensor.shape for known in parameters.references)


def grad(
    original: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """It skips the accumulation hooks, so the gradients of parameters are summed here."""
    outputs, given = unpack(outputs, grad_outputs)
    if not isinstance(inputs, (Tensor, Mapping)) and hasattr(inputs, "__next__"):
        inputs = list(inputs)
    wanted = list(inputs.values()) if isinstance(inputs, Mapping) else as_list(inputs)
    trained = [type(tensor) is nn.Parameter or parameters.is_adopted(tensor) for tensor in wanted]
    second_order = any(trained) and kwargs.get("create_graph", len(args) > 1 and args[1])
    if (
        is_ours(outputs)
        and job.divided
        and c.policy.partition == SLICE
        and (second_order or any(map(is_fast_weight, wanted)))
    ):
        refuse_second_order()
    if not is_ours(outputs) or not any(trained) or second_order or c.policy.adasum:
        with in_backward():
            return original(outputs, inputs, given, *args, **kwargs)
    parameters.adopt(tensor for tensor, is_trained in zip(wanted, trained) if is_trained)
    plan = describe_plain(outputs, given)
    ok(c.step_derive(ref(plan)))
    with in_backward():
        found = original(outputs, inputs, weighted(outputs, given, plan.root), *args, **kwargs)
    own = list(found.values()) if isinstance(found, Mapping) else found
    summed = [
        add_up_returned(gradient, tensor, plan) if is_trained else gradient
        for gradient, tensor, is_trained in zip(own, wanted, trained)
    ]
    recent[:] = [tensor for tensor, is_trained in zip(wanted, trained) if is_trained]
    end_pass(plan, outputs)
    return dict(zip(found, summed)) if isinstance(found, Mapping) else tuple(summed)


def flush_first(original: Any, *args: Any, **kwargs: Any) -> Any:
    flush()
    return original(*args, **kwargs)


def install() -> None:
    replace(torch.autograd, "backward", backward)
    replace(torch.autograd, "grad", grad)


def flush_before_reading() -> None:
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        replace(nn.utils, name, flush_first)
    replace(getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler, "unscale_", flush_first)
