"""Batch norm over the samples of all ranks."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from _hvdshim import tensors
from _hvdshim.native import c, ok, ref
from _hvdshim.state import eager, job, leave_graph, replace

plain_grad = torch.autograd.grad  # the program's takes and gives true gradients, and this one parts


def along_channels(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


class Summed(torch.autograd.Function):
    """Each rank's gradient is its part of the whole, so the way back is a sum too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        return tensors.add_up(values.double()).to(values.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return Summed.apply(gradient)


def differentiable(x: Tensor, weight: Any, bias: Any, count: float, eps: float) -> Tensor:
    """The same in plain operations, for a program that takes the gradient of a gradient."""
    others = [0, *range(2, x.dim())]
    centred = x - along_channels(Summed.apply(x.sum(others)) / count, x)
    result = centred * along_channels(
        torch.rsqrt(Summed.apply(centred.square().sum(others)) / count + eps), x
    )
    result = result if weight is None else result * along_channels(weight, x)
    return result if bias is None else result + along_channels(bias, x)


@eager
def derive(context: Any, gradient: Tensor) -> list[Any]:
    x, weight, bias, mean, variance = context.saved_tensors
    count, eps, needed = context.count, context.eps, context.needs_input_grad[:3]
    if torch.is_grad_enabled():
        wanted = [tensor for tensor, need in zip((x, weight, bias), needed) if need]
        found = iter(
            plain_grad(differentiable(x, weight, bias, count, eps), wanted, gradient, create_graph=True)
        )
        return [next(found) if need else None for need in needed]
    # PyTorch's kernel for fixed statistics gives the direct term, and the two sums for the others.
    scale = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
    saved = mean, torch.rsqrt(variance + eps)  # some of CUDA's kernels read these instead
    direct, by_weight, by_bias = torch.ops.aten.native_batch_norm_backward(
        gradient, x, scale, mean, variance, *saved, False, eps, [needed[0], True, True]
    )
    if needed[0]:
        sums = tensors.add_up(torch.stack([by_weight, by_bias]).double()) / count
        inverse = torch.rsqrt(variance.double() + eps)
        slope = -scale * inverse * inverse * sums[0]
        offset = -scale * inverse * sums[1] - slope * mean
        direct = (
            direct.to(mean.dtype)
            .addcmul_(x, along_channels(slope.to(mean.dtype), x))
            .add_(along_channels(offset.to(mean.dtype), x))
        )
    return [value if need else None for value, need in zip((direct, by_weight, by_bias), needed)]


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        x: Tensor,
        weight: Any,
        bias: Any,
        mean: Tensor,
        variance: Tensor,
        count: float,
        eps: float,
    ) -> Tensor:
        context.save_for_backward(x, weight, bias, mean, variance)
        context.count, context.eps = count, eps
        weight, bias = (None if tensor is None else tensor.to(mean.dtype) for tensor in (weight, bias))
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return (*derive(context, gradient), None, None, None, None)


def combine_moments(mean: Tensor, variance: Tensor, count: int) -> float:
    """Replaces each rank's by those of all, and returns how many values that is."""
    if not mean.is_cuda:
        return ok(c.norm_moments(tensors.describe(mean), tensors.describe(variance), count))
    own = ctypes.c_int64(count)
    total = ok(c.norm_weigh(ref(own)))

    def average(values: Tensor) -> Tensor:
        return tensors.add_up(values * (own.value / total) if own.value else torch.zeros_like(values))

    common = average(mean.double())
    variance.copy_(average(variance + (mean - common).square()))
    mean.copy_(common)
    return total


def normalise(
    x: Tensor, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float
) -> Tensor:
    """For this rank's rows, in training."""
    values = x.detach() if x.dtype == torch.float64 else x.detach().float()
    mean, variance = (
        torch.batch_norm_update_stats(values, None, None, 0.0)
        if values.numel()
        else values.new_zeros((2, x.shape[1]))
    )
    count = combine_moments(mean, variance, x.numel() // x.shape[1])
    if running_mean is not None:
        running_mean.data.mul_(1 - momentum).add_(mean, alpha=momentum)
    if running_var is not None:
        running_var.data.mul_(1 - momentum).add_(variance, alpha=momentum * count / max(count - 1, 1))
    return Normalise.apply(x, weight, bias, mean, variance, count, eps)


def batch_norm(
    original: Any,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    shared = training and c.policy.sync_norm and job.is_here()
    if shared and tensors.is_stand_in(input):
        leave_graph(torch.ops.aten.batch_norm.default)
    if not (shared and job.divided and tensors.is_plain(input)) or torch._C._get_tracing_state():
        return original(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return normalise(input, running_mean, running_var, weight, bias, momentum, eps)


def install() -> None:
    replace(functional, "batch_norm", batch_norm)
