"""torch.autograd.backward and grad with plain batches: weights the loss, and sums the gradients."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim import threads
from _hvdshim.native import DUE_SURVEY, LOCAL, Pass, c, ok, ref, refuse_second_order
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain
from _hvdshim.step_state import job
from _hvdshim.torch import backward_pass, buffers, parameters, tensors
from _hvdshim.torch.backward_pass import as_list
from _hvdshim.torch.plain import find_loose_parameters, loader, module_call
from _hvdshim.torch.plain.losses import stays_on_gpu

HALVES = (torch.float16, torch.bfloat16)


def describe_plain(outputs: list[Any], given: list[Any]) -> Pass:
    threads.is_followed()  # with plain batches, this stops the job instead of returning False
    backward_pass.join()
    if c.step_due() & DUE_SURVEY:
        find_loose_parameters.run(outputs)
    plan = backward_pass.describe()
    plan.sample_digest = loader.sample_digest.pop() if loader.sample_digest else 0
    plan.from_scalar = all(gradient is None or gradient.numel() == 1 for gradient in given)
    plan.from_half = any(getattr(output, "dtype", None) in HALVES for output in outputs)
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
    nested = job.in_backward and (job.is_here() or torch._C._current_graph_task_id() >= 0)
    return bool(job.thread) and not nested and backward_pass.has_graph(outputs)


def end_pass(plan: Pass, outputs: list[Any]) -> None:
    own_loss = plan.loss
    if plan.divided:
        buffers.average(plan.share)
    backward_pass.end(plan)
    has_loss = is_loss(outputs)
    if has_loss and stays_on_gpu(loss := outputs[0].data):
        term = loss.double() * plan.share if plan.share else torch.zeros_like(loss).double()
        loss.copy_(tensors.allreduce(term))
    elif has_loss and plan.loss != own_loss:
        outputs[0].data.fill_(plan.loss)
    module_call.note_backward()
    plain.divided_passes += plan.divided


def backward(original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    outputs, given = unpack(tensors, kwargs.pop("grad_variables", grad_tensors))
    if not is_ours(outputs):
        original(outputs, given, *args, **kwargs)
        return
    plan = describe_plain(outputs, given)
    ok(c.step_backward(ref(plan)))
    plain.set_divided(plan.divided)
    with backward_pass.reducing(plan):
        original(outputs, weighted(outputs, given, plan.root), *args, **kwargs)
    if plan.role == LOCAL:
        backward_pass.recent[:] = parameters.with_gradients()
    end_pass(plan, outputs)


def allreduce_returned(gradient: Any, parameter: Tensor, plan: Pass) -> Any:
    if not tensors.allreduce(torch.tensor(int(gradient is not None), device="cpu")):
        return None
    own = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
    return tensors.allreduce(own * plan.before_sum).mul_(plan.after_sum)


def is_fast_weight(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or tensor.is_leaf or not tensor.dim() or c.is_slice_size(len(tensor)):
        return False
    return any(getattr(known(), "shape", None) == tensor.shape for known in parameters.references)


def grad(
    original: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """torch.autograd.grad skips the accumulation hooks, so the parameters' gradients are summed here."""
    outputs, given = unpack(outputs, grad_outputs)
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    wanted = as_list(inputs)
    trained = [type(tensor) is nn.Parameter or parameters.is_registered(tensor) for tensor in wanted]
    second_order = any(trained) and kwargs.get("create_graph", len(args) > 1 and args[1])
    if is_ours(outputs) and plain.is_sliced() and (second_order or any(map(is_fast_weight, wanted))):
        refuse_second_order()
    if not is_ours(outputs) or not any(trained) or second_order or c.policy.adasum:
        with backward_pass.in_backward():
            return original(outputs, inputs, given, *args, **kwargs)
    parameters.register(tensor for tensor, is_trained in zip(wanted, trained) if is_trained)
    plan = describe_plain(outputs, given)
    ok(c.step_derive(ref(plan)))
    with backward_pass.in_backward():
        found = original(outputs, inputs, weighted(outputs, given, plan.root), *args, **kwargs)
    summed = [
        allreduce_returned(gradient, tensor, plan) if is_trained else gradient
        for gradient, tensor, is_trained in zip(as_list(found), wanted, trained)
    ]
    backward_pass.recent[:] = [tensor for tensor, is_trained in zip(wanted, trained) if is_trained]
    end_pass(plan, outputs)
    return dict(zip(found, summed)) if isinstance(found, Mapping) else tuple(summed)


def install() -> None:
    replace(torch.autograd, "backward", backward)
    replace(torch.autograd, "grad", grad)
