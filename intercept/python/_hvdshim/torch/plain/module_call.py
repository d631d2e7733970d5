"""Module calls with plain batches: finds which modules the program trains, and on which batch."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from _hvdshim.native import Input, c, ok, ref
from _hvdshim.patching import eager, transparent
from _hvdshim.plain_step_state import plain, ranks_own_data
from _hvdshim.step_state import job
from _hvdshim.torch import buffers, parameters
from _hvdshim.torch.plain import repeated_work
from _hvdshim.torch.plain.batches import recognise
from _hvdshim.torch.tensors import SAMPLE_BYTES, digest, is_traced, tensors_in
from _hvdshim.weak_tables import forgetting

MOST_INPUTS = 16


class TopModule:
    """A top module: one with parameters or buffers that the program calls directly."""

    def __init__(self, module: nn.Module) -> None:
        self.module = forgetting(_tops, module)
        self.registered = False
        self.mode_called: bool | None = None  # `training` in its latest call with gradients
        self.mode_trained = True  # `training` in the latest call that led to a backward pass
        self.steps_in_eval = False


progress = 0  # counts batches and optimizer steps
_tops: dict[int, TopModule] = {}
_trained: list[TopModule] = []  # the top modules of the last backward pass


def is_training() -> bool:
    """Gradients in evaluation mode may be for saliency or an attack, unless an optimizer has used them."""
    tops = [(top, module) for top in _trained if (module := top.module()) is not None]
    trains = (module.training if top.mode_trained else top.steps_in_eval for top, module in tops)
    return torch.is_grad_enabled() and (not tops or any(trains))


def note_progress() -> None:
    global progress
    progress += 1


def note_step() -> None:
    note_progress()
    for top in _trained if not any(top.mode_trained for top in _trained) else ():
        top.steps_in_eval = True


def has_run() -> bool:
    return any(top.mode_called is not None for top in _tops.values())


def note_backward() -> None:
    called = [top for top in _tops.values() if top.mode_called is not None]
    for top in called:
        top.mode_trained, top.mode_called = bool(top.mode_called), None
    _trained[:] = called or _trained


def report_input(inputs: list[Tensor], training: bool) -> None:
    batch = recognise(inputs)
    described = Input(training)
    if inputs and not inputs[0].is_nested:
        described.rows, described.columns = (*map(int, inputs[0].shape[:2]), 0, 0)[:2]
        described.is_float = inputs[0].is_floating_point()
    if training and (batch is None or ranks_own_data()) and c.step_is_unsure():
        # Reading from a GPU would wait for it.
        spared = any(tensor.is_cuda for tensor in inputs) and c.step_looks_sliced(ref(described))
        described.digest = c.policy.rank if spared else digest(inputs, SAMPLE_BYTES)
    plain.set_divided(ok(c.step_forward(batch and ref(batch), ref(described))))


@eager
def enter(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if not job.is_here() or job.in_backward or isinstance(module, nn.modules.loss._Loss):
        return False
    inputs = list(itertools.islice(tensors_in((args, kwargs)), MOST_INPUTS))
    if is_traced(inputs):
        return False
    top = _tops.get(id(module))
    if top is None:
        if next(itertools.chain(module.parameters(), module.buffers()), None) is None:
            return False
        top = _tops[id(module)] = TopModule(module)
    with_gradients = torch.is_grad_enabled()
    training = with_gradients and (module.training or not top.mode_trained)
    if with_gradients:
        top.mode_called = module.training
    if training and not top.registered:
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        parameters.register((each for each in module.parameters() if each.is_leaf), names=names)
        buffers.register(module)
        top.registered = True
    report_input(inputs, training)
    job.nested = True
    return True


def install() -> None:
    original = nn.Module.__call__

    # Module hooks would slow every layer down, or end up in the program's pickles.
    @transparent
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if job.nested or not enter(self, args, kwargs):
            return original(self, *args, **kwargs)
        try:
            return repeated_work.share(original(self, *args, **kwargs), (args, kwargs))
        finally:
            job.nested = False

    nn.Module.__call__ = call
