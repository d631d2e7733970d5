"""Replays ("native modules"): a module call that is sure to repeat an earlier one runs without dispatch.

A call is recorded as the plain operations and collectives that the rules made of it. The recorded sizes are
the global ones, so `x / len(x)` stays right. A recording is replayed only while the inputs look the same and
all Python state that the call could read is the same objects as before. A call that changed such state, read
a tensor's values or reached outside Python is never replayed. A replay makes the same collectives as
dispatch, so the ranks need not agree on when to replay.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, Callable, cast

import torch
from torch import Tensor, nn

from _hvdshim.native import log_debug
from _hvdshim.step_state import job
from _hvdshim.torch.sharded.context import now
from _hvdshim.torch.sharded.replay.guards import CONSTANTS, Guards, HistoryHolder, Unguardable
from _hvdshim.torch.sharded.replay.plan import Plan
from _hvdshim.torch.sharded.replay.recorder import Recorder
from _hvdshim.torch.sharded.tensor import Sharded, depth_of

MOST_KEYS, MOST_PLANS = 256, 16
MOST_REFUSALS = 3  # more than one, because the first calls may fill caches
# A recording takes as long as several small steps, so they are rationed. Replays earn more than other calls.
FIRST_RECORDINGS, EARNED_BY_REPLAY, EARNED_BY_CALL = 8, 1 / 20, 1 / 400


class NoKey(Exception):
    pass


class History:
    """The recordings and plans of one module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.seen: set[Any] = set()
        self.plans: dict[Any, list[Plan]] = {}
        self.guards: Guards | None = None  # from the latest recording
        self.recordings = float(FIRST_RECORDINGS)  # how many more the module may have
        self.refusals = 0  # in a row


def history_of(module: nn.Module) -> History:
    holder = module._non_persistent_buffers_set
    if type(holder) is not HistoryHolder or holder.history.module() is not module:
        holder = vars(module)["_non_persistent_buffers_set"] = HistoryHolder(holder)
        holder.history = History(module)
    return cast(History, holder.history)


def describe(value: Any, inputs: list[Tensor]) -> Any:
    kind = type(value)
    if kind is Sharded or kind is Tensor:
        for at, earlier in enumerate(inputs):
            if earlier is value:
                return Tensor, at
        inputs.append(value)
        plain = value if kind is Tensor else value.whole if value.mirrored else value.rows
        if plain is None or vars(value) or plain.layout != torch.strided or plain.is_nested:
            raise NoKey("an argument is not a plain dense tensor")
        kept = None if kind is Tensor else (value.placement, plain is value.whole, depth_of(value))
        return plain.shape, plain.stride(), plain.dtype, plain.device, plain.requires_grad, kept
    if kind in CONSTANTS:
        return kind, repr(value) if kind is float else value
    if kind is tuple or kind is list:
        return kind, *[describe(item, inputs) for item in value]
    if kind is dict:
        return kind, *[describe(item, inputs) for item in value.items()]
    raise NoKey("an argument is an object, which may hide tensors and be changed")


def modes() -> tuple[Any, ...]:
    autocast = torch._C._is_any_autocast_enabled() and repr(autocast_types())
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), autocast


def autocast_types() -> tuple[Any, ...]:
    if hasattr(torch, "get_autocast_dtype"):
        return tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
        )
    return (
        torch.is_autocast_cpu_enabled() and torch.get_autocast_cpu_dtype(),
        torch.is_autocast_enabled() and torch.get_autocast_gpu_dtype(),
    )


def record(history: History, key: Any, inputs: list[Tensor], module: nn.Module, given: Any, run: Any) -> Any:
    """Runs the call by dispatch, and keeps a plan if the guards held before it and after."""
    guards = history.guards if history.guards and history.guards.hold() else None
    history.recordings -= 1
    recorder = Recorder(inputs)
    result = recorder.observe(run)
    try:
        if recorder.refusal:
            raise Unguardable(recorder.refusal)
        if describe(given, []) != key[0]:
            raise Unguardable("it changes its arguments")
        is_covered = guards is not None and guards.codes.issuperset(recorder.codes)
        if guards is None or not is_covered or not guards.hold():
            history.guards = Guards(module, recorder.codes)
            if is_covered:
                raise Unguardable("it changes some state")
            return result
        plan = Plan(recorder, guards, result)
    except (Unguardable, NoKey) as why:
        log_debug(f"{type(module).__name__} is not native: {why}")
        history.refusals += 1
        return result
    log_debug(f"{type(module).__name__} is native, in {len(recorder.steps)} operations")
    history.refusals = 0
    history.plans[key] = [plan, *history.plans.pop(key, [])[:1]]  # training and evaluation may share a key
    if len(history.plans) > MOST_PLANS:
        del history.plans[next(iter(history.plans))]
    return result


def call(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    history = history_of(module)
    if now.recomputed or (history.refusals >= MOST_REFUSALS and not history.plans):
        return original(module, *args, **kwargs)
    inputs: list[Tensor] = []
    try:
        key = describe((args, kwargs), inputs), modes(), now.rows
    except NoKey:
        return original(module, *args, **kwargs)
    for plan in history.plans.get(key, ()):
        if plan.guards.hold():
            history.recordings = min(history.recordings + EARNED_BY_REPLAY, FIRST_RECORDINGS)
            return plan.replay(inputs)
    history.recordings = min(history.recordings + EARNED_BY_CALL, FIRST_RECORDINGS)
    is_watched = sys.getprofile() or sys.gettrace() or torch._C._len_torch_dispatch_stack()
    if key in history.seen and history.recordings >= 1 and not is_watched and not job.in_backward:
        return record(history, key, inputs, module, (args, kwargs), lambda: original(module, *args, **kwargs))
    if len(history.seen) >= MOST_KEYS:
        history.seen.clear()
    history.seen.add(key)
    return original(module, *args, **kwargs)
