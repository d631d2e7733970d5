"""How a Keras step on PyTorch reaches the library. The PyTorch adapter sums its gradients."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

import numpy as np
import torch
from keras import ops

from _hvdshim.step_state import job
from _hvdshim.torch import parameters
from _hvdshim.torch.plain import losses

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


def register(variables: list[Any]) -> None:
    """Names parameters by their Keras paths. PyTorch orders them by name, which loading a model changes."""
    names = {id(variable.value): variable.path for variable in variables}
    parameters.register((variable.value for variable in variables), names=names)


def as_written(function: Callable[..., Any]) -> Any:
    return function


def combine_loss(own: Any, terms: Any) -> Any:
    return losses.settle(own, terms, lambda: own)  # Keras's mean of no terms is 0
