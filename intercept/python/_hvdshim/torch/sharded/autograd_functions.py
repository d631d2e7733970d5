"""What gets past __torch_function__: the program's own autograd functions, checkpoints and transforms."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from typing import Any, Callable, Iterator

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import Function

from _hvdshim import imports, sites, tensors
from _hvdshim.state import job, replace, transparent
from _hvdshim.torch.context import forbid_replay, now
from _hvdshim.torch.hooks import to_part, to_true, unwrap
from _hvdshim.torch.sharded import (
    NO_MEMORY,
    REFUSES_MEMORY,
    Sharded,
    each_tensor,
    map_tensors,
    mirror,
    shard,
    wrap,
)

# Their functions are linear in the gradient, and are given plain tensors.
KNOWN = ("_hvdshim", "torch._", "torch.nn.modules._functions", "torch.utils.checkpoint")
TRANSFORMS = "vmap grad grad_and_value jacrev jacfwd hessian functionalize"

_apply = inspect.getattr_static(Function, "apply")


@contextlib.contextmanager
def as_before(state: tuple[bool, int]) -> Iterator[None]:
    """Code that runs twice must divide its batch in the same way, or its dropout would draw other masks."""
    before = now.in_module, now.rows, now.recomputed
    now.in_module, now.rows, now.recomputed = *state, True
    try:
        yield
    finally:
        now.in_module, now.rows, now.recomputed = before


def restorer(tensor: Any) -> Callable[[Any], Any]:
    """Gives a plain tensor that stands for this one the same placement."""
    if type(tensor) is not Sharded or tensor.placement.dim < 0:
        return lambda plain: plain
    return functools.partial(shard if tensor.mirrored else wrap, placement=tensor.placement)


class Context:
    """What the program's function takes for autograd's. Its own attributes stay here."""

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


def stop_extension(frame: Any, event: str, function: Any) -> None:
    is_bound = event == "c_call" and type(function.__self__).__name__.startswith(("PyCapsule", "pybind11"))
    if is_bound and str(function.__module__).partition(".")[0] not in ("torch", "None"):
        raise RuntimeError(NO_MEMORY)


@contextlib.contextmanager
def stopping_extensions(kind: Any) -> Iterator[None]:
    """Where a tensor cannot refuse its memory, an extension would crash. So it is stopped before the call."""
    is_needed = not REFUSES_MEMORY and kind is not torch.utils.checkpoint.CheckpointFunction
    before = sys.getprofile()
    if not is_needed or not (before is None or callable(before)):
        yield
        return
    sys.setprofile(stop_extension)
    try:
        yield
    finally:
        sys.setprofile(before)


def with_memory(kind: Any, half: str, context: Context | None, args: Any) -> Any:
    """Runs a half of a function. One that hands its tensors to a C++ extension gets them whole."""
    function = getattr(kind, half) if context is None else functools.partial(getattr(kind, half), context)
    if kind not in _need_memory:
        try:
            with stopping_extensions(kind):
                return function(*args)
        except RuntimeError as error:
            if NO_MEMORY not in str(error) or kind is torch.utils.checkpoint.CheckpointFunction:
                raise
            _need_memory.add(kind)
    if context is not None:
        context.restorers = [lambda plain, then=then: mirror(then(plain)) for then in context.restorers]
    return function(*map(mirror, args))


class Call:
    def __init__(self, kind: Any, args: Any, placements: Any) -> None:
        self.kind, self.args, self.inputs = kind, args, placements
        self.state, self.site = (now.in_module, now.rows), sites.site()
        self.outputs: tuple[Any, ...] = ()
        self.restorers: list[Callable[[Any], Any]] = []


class Bridge(Function):
    """Runs both halves of the program's function on whole-batch tensors and true gradients."""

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
    """A backward of the program's own may be non-linear, so this serves replicated tensors too."""
    is_known = kind.__module__.startswith(KNOWN) and kind is not torch.utils.checkpoint.CheckpointFunction
    is_known = is_known and not any(type(each) is Sharded for each in args)
    if is_known or job.nested or not job.is_here() or is_transformed(args):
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
    is_fake = any(type(each) is not Sharded and tensors.is_stand_in(each) for each in each_tensor(args))
    return bool(is_fake or torch._C._are_functorch_transforms_active())


def checkpoint(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The reentrant kind is an autograd function like any other."""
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
    """For what must see real tensors, and no module dividing them."""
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
    """These give a tensor's memory to another without asking __torch_function__."""
    data, as_subclass, make_subclass = Tensor.data, Tensor.as_subclass, Tensor._make_subclass
    Tensor.data = property(data.__get__, lambda tensor, value: data.__set__(tensor, mirror(value)))
    Tensor.as_subclass = lambda tensor, *args, **kwargs: as_subclass(mirror(tensor), *args, **kwargs)
    Tensor._make_subclass = staticmethod(lambda *args, **kwargs: make_subclass(*map(mirror, args), **kwargs))


def replace_all(owner: Any, names: str, function: Callable[..., Any]) -> None:
    for name in filter(functools.partial(hasattr, owner), names.split()):
        replace(owner, name, function)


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
        imports.after(name, lambda module: replace_all(module, "export", run_whole))
