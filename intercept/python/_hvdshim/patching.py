"""Replaces a framework's functions by the adapter's, in a way that torch.compile tolerates."""

from __future__ import annotations

import functools
import sys
import traceback
from typing import Any, Callable, TypeVar, cast

from _hvdshim import import_hooks

Function = TypeVar("Function", bound=Callable[..., Any])
originals: dict[int, Any] = {}  # replaced functions, by the id of their replacement


def transparent(function: Function) -> Function:
    """Makes torch.compile skip a shared wrapper. It would recompile for each use, and soon give up."""
    import_hooks.after("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))
    return function


def eager(function: Function) -> Function:
    """Keeps torch.compile out of a function, since it can neither trace nor skip a call into the library."""
    target = function

    def hide(dynamo: Any) -> None:
        nonlocal target
        target = dynamo.disable(function)

    @transparent
    def call(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    import_hooks.after("torch._dynamo", hide)
    return cast(Function, call)


def leave_graph(function: Any) -> None:
    """Forces a graph break. torch.compile puts PyTorch's own functions and layers into its graph after one
    call with fake tensors, and runs them eagerly if that call raises this error. An export is left
    unbroken."""
    callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]
    compiling = any(code.co_name == "get_fake_value" for code in callers)
    if compiling and not any("export" in code.co_name and "torch" in code.co_filename for code in callers):
        raise sys.modules["torch._subclasses.fake_tensor"].UnsupportedOperatorException(function)


def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Replaces an attribute of `owner` by `function`, which gets the original as its first argument."""
    original = getattr(owner, name)
    body = eager(function)

    @transparent
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return body(original, *args, **kwargs)

    functools.update_wrapper(replacement, original, updated=())
    originals[id(replacement)] = original
    setattr(owner, name, replacement)


def replace_all(owner: Any, names: str, function: Callable[..., Any]) -> None:
    """`replace` for each of the names that this version of `owner` has."""
    for name in filter(functools.partial(hasattr, owner), names.split()):
        replace(owner, name, function)
