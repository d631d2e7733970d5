"""Handles what bypasses __torch_function__: custom autograd functions, checkpoints and transforms."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from typing import Any, Callable, Iterator

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import Function

from _hvdshim import call_sites, import_hooks
from _hvdshim.patching import replace, replace_all, transparent
from _hvdshim.step_state import job
from _hvdshim.torch import tensors
from _hvdshim.torch.sharded.context import forbid_replay, now
from _hvdshim.torch.sharded.hooks import to_part, to_true, unwrap
from _hvdshim.torch.sharded.replica_sync import take_over
from _hvdshim.torch.sharded.tensor import NO_MEMORY, Sharded, each_tensor, map_tensors, mirror, shard, wrap

# The autograd functions of these modules are linear in the gradient, and are given plain tensors.
KNOWN = ("_hvdshim", "torch._", "torch.nn.modules._functions", "torch.utils.checkpoint")
TRANSFORMS = "vmap grad grad_and_value jacrev jacfwd hessian functionalize"
MEMORY_ERRORS = (NO_MEMORY, "doesn't have storage", "Cannot access storage")

_apply = inspect.getattr_static(Function, "apply")


@contextlib.contextmanager
def as_before(state: tuple[bool, int]) -> Iterator[None]:
    """Restores the context for recomputed code, which must shard as before to repeat its dropout masks."""
    before = now.in_module, now.rows, now.recomputed
    now.in_module, now.rows, now.recomputed = *state, True
    try:
        yield
    finally:
        now.in_module, now.rows, now.recomputed = before


def restorer(tensor: Any) -> Callable[[Any], Any]:
    """Returns a function that gives a plain tensor the placement that `tensor` has."""
    if type(tensor) is not Sharded or tensor.placement.dim < 0:
        return lambda plain: plain
    return functools.partial(shard if tensor.mirrored else wrap, placement=tensor.placement)


class Context:
    """The `ctx` that the program's function gets. Attributes that the function sets stay in this object."""

    def __init__(self, real: Any) -> None:
        self.real = real
        self.restorers: list[Any] = []
        self.needs_input_grad = real.needs_input_grad[1:]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["real"], name)

    def save_for_backward(self, *saved: Any) -> None:
        self.restorers = [restorer(tensor) for tensor in saved]
        self.real.save_for_backward(*(unwrap(tensor)[0] for tensor in saved))

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(restore(plain) for restore, plain in zip(self.restorers, self.real.saved_tensors))

    saved_variables = saved_tensors

    def mark_dirty(self, *changed: Tensor) -> None:
        self.real.mark_dirty(*(unwrap(tensor)[0] for tensor in changed))

    def mark_non_differentiable(self, *results: Tensor) -> None:
        self.real.mark_non_differentiable(*(unwrap(tensor)[0] for tensor in results))


_need_memory: weakref.WeakSet[type] = weakref.WeakSet()


def with_memory(kind: Any, half: str, context: Context | None, args: Any) -> Any:
    """Runs `forward` or `backward`. If it passes tensors to a C++ extension, it is rerun on gathered ones."""
    function = getattr(kind, half) if context is None else functools.partial(getattr(kind, half), context)
    if kind not in _need_memory:
        try:
            return function(*args)
        except RuntimeError as error:
            is_about_memory = any(text in str(error) for text in MEMORY_ERRORS)
            if not is_about_memory or kind is torch.utils.checkpoint.CheckpointFunction:
                raise
            _need_memory.add(kind)
    if context is not None:
        context.restorers = [lambda plain, then=then: mirror(then(plain)) for then in context.restorers]
    return function(*map(mirror, args))


class Call:
    def __init__(self, kind: Any, args: Any, placements: Any) -> None:
        self.kind, self.args, self.inputs = kind, args, placements
        self.state, self.site = (now.in_module, now.rows), call_sites.site()
        self.outputs: tuple[Any, ...] = ()
        self.restorers: list[Callable[[Any], Any]] = []


class Bridge(Function):
    """Runs forward and backward of the program's function on whole-batch tensors and true gradients."""

    @staticmethod
    def forward(real: Any, call: Call, *plain: Any) -> Any:
        kind, args, call.args = call.kind, call.args, None
        context = Context(real)
        with as_before(call.state):
            if kind.setup_context is Function.setup_context:
                result = with_memory(kind, "forward", context, args)
            else:
                result = with_memory(kind, "forward", None, args)
                kind.setup_context(context, args, result)
        results = result if isinstance(result, tuple) else (result,)
        outputs, call.outputs = zip(*map(unwrap, results)) if results else ((), ())
        call.restorers = [restorer(each) for each in results]
        real.call, real.context, context.real = call, context, None  # a cycle would keep the graph alive
        return outputs if isinstance(result, tuple) else outputs[0]

    @staticmethod
    def backward(real: Any, *parts: Any) -> Any:
        call, context = real.call, real.context
        given = [to_true(part, placement, call.site) for part, placement in zip(parts, call.outputs)]
        context.real, context.needs_input_grad = real, real.needs_input_grad[1:]
        half = "backward" if call.kind.vjp is Function.vjp else "vjp"
        try:
            with as_before(call.state):
                found = with_memory(call.kind, half, context, given)
        finally:
            context.real = None
        found = found if isinstance(found, tuple) else (found,)
        needed = (each if is_needed else None for each, is_needed in zip(found, context.needs_input_grad))
        return (None, *map(to_part, needed, call.inputs))


@transparent
def apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces Function.apply for replicated tensors too, since a custom backward may be non-linear."""
    is_known = kind.__module__.startswith(KNOWN) and kind is not torch.utils.checkpoint.CheckpointFunction
    is_known = is_known and not any(type(each) is Sharded for each in args)
    if is_known or not (job.speaks() or take_over()) or job.nested or is_transformed(args):
        return _apply.__get__(None, kind)(*map(mirror, args), **kwargs)
    forbid_replay("it has an autograd function")
    if kwargs or kind.setup_context is not Function.setup_context:
        skipped = (None,) * (kind.setup_context is Function.setup_context)
        bound = inspect.signature(kind.forward).bind(*skipped, *args, **kwargs)
        bound.apply_defaults()
        args = bound.args[len(skipped) :]
    plain, placements = zip(*map(unwrap, args)) if args else ((), ())
    call = Call(kind, args, placements)
    result = Bridge.apply(call, *plain)
    if isinstance(result, tuple):
        return tuple(restore(each) for restore, each in zip(call.restorers, result))
    return call.restorers[0](result)


def is_transformed(args: Any) -> bool:
    return tensors.has_fake(each_tensor(args)) or bool(torch._C._are_functorch_transforms_active())


def checkpoint(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Handles non-reentrant checkpoints. The reentrant kind is an autograd function like any other."""
    if kwargs.get("use_reentrant") is not False or job.nested or not job.is_here():
        return original(function, *args, **kwargs)
    forbid_replay("it has a checkpoint")
    state, restorers = (now.in_module, now.rows), [restorer(tensor) for tensor in args]
    first = [args]

    def run(*plain: Any, **options: Any) -> Any:
        given = first.pop() if first else [restore(each) for restore, each in zip(restorers, plain)]
        with as_before(state):
            return function(*given, **options)

    return original(run, *(unwrap(tensor)[0] for tensor in args), **kwargs)


def run_whole(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a function that needs real tensors. Its arguments are gathered, and no module shards them."""
    if not job.is_here():
        return original(*args, **kwargs)
    forbid_replay("it transforms a function")
    args, kwargs = map_tensors(mirror, (args, kwargs))
    with job.set_for_now(nested=True):
        return original(*args, **kwargs)


def transform(original: Any, *args: Any, **kwargs: Any) -> Any:
    transformed = original(*args, **kwargs)
    return functools.wraps(transformed)(lambda *given, **options: run_whole(transformed, *given, **options))


def as_tensor(original: Any, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Any:
    if type(data) is Sharded and not kwargs:
        return data.to(device=device or data.device, dtype=dtype or data.dtype)
    return original(mirror(data), dtype=dtype, device=device, **kwargs)


def new_parameter(original: Any, kind: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(kind, mirror(data), *args, **kwargs)


def take_over_memory() -> None:
    """Patches the methods that pass a tensor's memory to another tensor without __torch_function__."""
    data, as_subclass, make_subclass = Tensor.data, Tensor.as_subclass, Tensor._make_subclass
    Tensor.data = property(data.__get__, lambda tensor, value: data.__set__(tensor, mirror(value)))
    Tensor.as_subclass = lambda tensor, *args, **kwargs: as_subclass(mirror(tensor), *args, **kwargs)
    Tensor._make_subclass = staticmethod(lambda *args, **kwargs: make_subclass(*map(mirror, args), **kwargs))


def install() -> None:
    Function.apply = classmethod(apply)
    take_over_memory()
    replace_all(getattr(torch._C, "ScriptFunction", None), "__call__", run_whole)
    replace(torch.utils.checkpoint, "checkpoint", checkpoint)
    replace_all(torch, "as_tensor asarray", as_tensor)
    replace(nn.Parameter, "__new__", new_parameter)
    replace_all(torch.func, TRANSFORMS, transform)
    replace_all(torch, "vmap", transform)
    replace_all(torch.func, "vjp jvp linearize", run_whole)
    replace_all(torch.jit, "trace trace_module", run_whole)
    for name in ("torch.onnx", "torch.export"):
        import_hooks.after(name, lambda module: replace_all(module, "export", run_whole))
