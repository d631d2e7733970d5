"""How a Keras step on PyTorch reaches the library. The PyTorch adapter sums its gradients."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import numpy as np
import torch
from keras import ops

from _hvdshim import losses, parameters
from _hvdshim.native import Loss
from _hvdshim.state import job

outside_graph = contextlib.nullcontext
may_need_gradients = torch.is_grad_enabled
is_live = job.is_here
using = contextlib.nullcontext


def call(function: Callable[..., Any], inputs: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    results = function(*(np.asarray(ops.convert_to_numpy(value)) for value in inputs))
    return [ops.convert_to_tensor(np.array(result), dtype) for result, (dtype, _) in zip(results, specs)]


class Redirect(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Any, value: Any, backward: Any) -> Any:
        context.derive = backward
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None, None]:
        return context.derive(gradient), None, None


redirect = Redirect.apply


def enrol(variables: list[Any]) -> None:
    """PyTorch would number them by their names, and a loaded model has other ones than a new one."""
    names = {id(variable.value): variable.path for variable in variables}
    parameters.adopt((variable.value for variable in variables), names=names)


def as_written(function: Callable[..., Any]) -> Any:
    return function


def combine_loss(own: Any, terms: Any, rows: int) -> Any:
    loss = Loss(has_gradient=own.requires_grad, digest=job.loss_digest(rows))
    loss.value, loss.terms = float(own.detach()), float(terms)
    return losses.settle(own, loss, lambda: own)  # Keras's mean of nothing is 0
