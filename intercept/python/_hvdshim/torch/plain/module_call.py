"""Modules: which ones the program trains, and on what it calls them."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim import buffers, parameters
from _hvdshim.batches import recognise
from _hvdshim.native import RESEED, Input, c, ok, ref
from _hvdshim.state import eager, forgetting, job, transparent
from _hvdshim.tensors import SAMPLE_BYTES, digest, is_stand_in, tensors_in

MOST_INPUTS = 16


class Root:
    """A module with state that the program calls itself."""

    def __init__(self, module: nn.Module) -> None:
        self.module = forgetting(_roots, module)
        self.adopted = False
        self.mode_called: bool | None = None  # `training` in its latest call with gradients
        self.mode_trained = True  # and in the one that led to a backward pass
        self.steps_in_eval = False


_roots: dict[int, Root] = {}
_trained: list[Root] = []  # in the last backward pass


def is_training() -> bool:
    """Gradients in evaluation mode may be for saliency or an attack, unless an optimizer has used them."""
    roots = [(root, module) for root in _trained if (module := root.module()) is not None]
    trains = (module.training if root.mode_trained else root.steps_in_eval for root, module in roots)
    return torch.is_grad_enabled() and (not roots or any(trains))


def note_step() -> None:
    for root in _trained if not any(root.mode_trained for root in _trained) else ():
        root.steps_in_eval = True


def has_run() -> bool:
    return any(root.mode_called is not None for root in _roots.values())


def note_backward() -> None:
    called = [root for root in _roots.values() if root.mode_called is not None]
    for root in called:
        root.mode_trained, root.mode_called = bool(root.mode_called), None
    _trained[:] = called or _trained


def report_input(inputs: list[Tensor], training: bool) -> None:
    batch = recognise(inputs)
    described = Input(training)
    if inputs and not inputs[0].is_nested:
        described.rows, described.columns = (*map(int, inputs[0].shape[:2]), 0, 0)[:2]
        described.is_float = inputs[0].is_floating_point()
    if training and (batch is None or c.policy.partition >= RESEED) and c.step_is_unsure():
        # Reading from a GPU would wait for it.
        spared = any(tensor.is_cuda for tensor in inputs) and c.step_looks_sliced(ref(described))
        described.digest = c.policy.rank if spared else digest(inputs, SAMPLE_BYTES)
    job.set_divided(ok(c.step_forward(batch and ref(batch), ref(described))))


@eager
def enter(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if not job.is_here() or job.in_backward or isinstance(module, nn.modules.loss._Loss):
        return False
    inputs = list(itertools.islice(tensors_in((args, kwargs)), MOST_INPUTS))
    transformed = torch._C._functorch.peek_interpreter_stack() is not None  # by torch.func
    if transformed or torch._C._get_tracing_state() or any(map(is_stand_in, inputs)):
        return False
    root = _roots.get(id(module))
    if root is None:
        if next(itertools.chain(module.parameters(), module.buffers()), None) is None:
            return False
        root = _roots[id(module)] = Root(module)
    with_gradients = torch.is_grad_enabled()
    training = with_gradients and (module.training or not root.mode_trained)
    if with_gradients:
        root.mode_called = module.training
    if training and not root.adopted:
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        parameters.adopt((parameter for parameter in module.parameters() if parameter.is_leaf), names=names)
        buffers.adopt(module)
        root.adopted = True
    report_input(inputs, training)
    job.nested = True
    return True


def install() -> None:
    original = nn.Module.__call__

    # Hooks would slow every layer down, or end up in the program's pickles.
    @transparent
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if job.nested or not enter(self, args, kwargs):
            return original(self, *args, **kwargs)
        try:
            return original(self, *args, **kwargs)
        finally:
            job.nested = False

    nn.Module.__call__ = call
