"""Records one call of a module: its operations on plain tensors, its Python code, and its calls into C."""

from __future__ import annotations

import collections
import sys
import types
import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from _hvdshim import call_sites
from _hvdshim.torch.sharded.context import now
from _hvdshim.torch.sharded.dispatch import dispatch
from _hvdshim.torch.sharded.tensor import Sharded, each_tensor, map_tensors

# The code in these files only passes a call on to the function mode.
FORWARDING = (
    "/torch/overrides.py",
    "/torch/nn/functional.py",
    "/torch/_tensor.py",
    "/torch/functional.py",
    "/torch/_jit_internal.py",
    "/torch/_VF.py",
)
# Queries of a tensor whose answers are fixed by a plan's key and guards.
METADATA = """
    shape size dim ndim ndimension numel nelement __len__ dtype device layout requires_grad is_cuda is_cpu
    is_meta is_nested is_sparse is_sparse_csr is_quantized is_mkldnn is_floating_point is_complex
    element_size itemsize stride is_contiguous __hash__ type
"""
ASKED_BY_RULES = {"data_ptr", "_version", "is_leaf", "retains_grad", "_backward_hooks"}
# These C functions change nothing, and read only their arguments or what a plan's key holds.
PURE = """
    abs all any callable divmod format getattr hasattr isinstance issubclass iter len max min next pow repr
    round setattr sorted sum vars is_grad_enabled is_inference_mode_enabled get_default_dtype
    is_autocast_enabled is_autocast_cpu_enabled _is_any_autocast_enabled get_autocast_dtype
    get_autocast_gpu_dtype _is_tracing _get_tracing_state _has_torch_function _has_torch_function_unary
    _has_torch_function_variadic _log_api_usage_once
"""
PURE_OWNERS = (str, int, float, tuple, list, dict, set, frozenset, slice, range, collections.deque)
READING_INDICES = ("tensor_split", "pack_padded", "pad_packed")  # read values without a tagged operator
SHAPED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Slot(NamedTuple):
    """A tensor of the recording."""

    number: int


class Step(NamedTuple):
    function: Any
    args: Any  # with slots in place of tensors
    kwargs: Any
    result: Any
    shapes: Any = None  # of the results, if the operation takes indices or a mask


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def is_pure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, PURE_OWNERS) or any(owner is kind for kind in (*PURE_OWNERS, object)):
        return True  # the guards will show what the method has changed
    module = getattr(owner, "__name__", None) if isinstance(owner, types.ModuleType) else function.__module__
    package = str(module).partition(".")[0]
    is_listed = package in ("builtins", "torch") and function.__name__ in PURE.split()
    return is_listed or package in ("math", "_operator")


def is_composite(operator: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return operator.namespace == "aten" and bool(
        torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    )


class Operators(TorchDispatchMode):
    """Sees the ATen operators below each function, and any operator that C++ code calls directly."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self.recorder
        recorder.depth += 1
        try:
            if recorder.depth == 1:
                recorder.refuse("it calls an operator from C++")
            elif not recorder.in_primitive and self.follows_data(operator, args):
                recorder.refuse("it reads a tensor's values")
            # In inference mode, a composite operator comes here before it has been taken apart.
            if torch.is_inference_mode_enabled() and is_composite(operator):
                with self:
                    return operator.decompose(*args, **(kwargs or {}))
            if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.name():
                recorder.draws_shared |= not recorder.in_primitive
            return operator(*args, **(kwargs or {}))
        finally:
            recorder.depth -= 1

    @staticmethod
    def follows_data(operator: Any, args: Any) -> bool:
        if operator is torch.ops.aten.index.Tensor:
            return any(index.dtype in (torch.bool, torch.uint8) for index in each_tensor(args[1]))
        is_known = operator.namespace in ("aten", "prim")
        return not is_known or not SHAPED_BY_DATA.isdisjoint(operator.tags)


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.refusal = ""
        self.codes: dict[types.CodeType, dict[str, Any]] = {}  # the code that ran, with its globals
        self.steps: list[Step] = []
        self.outside: dict[Slot, Tensor] = {}  # weights, buffers and constants
        self.slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self.digests: list[int] = []  # the operations that operand_check.py has noted
        self.reads: list[tuple[Slot, int, int]] = []  # the tensors that operand_check.py has noted
        self.count = 0
        self.depth = self.in_rules = self.in_primitive = 0
        self.unexplained: Any = None  # a running C function that has not reached this mode
        self.compiler = now.compiler
        self.draws_shared = False
        self.work = self.divided_work = 0
        for tensor in inputs:
            self.new_slot(plain_of(tensor))

    def refuse(self, why: str) -> None:
        self.refusal = self.refusal or why

    def observe(self, run: Callable[[], Any]) -> Any:
        work, divided_work = now.work, now.divided_work
        now.recorder = self
        try:
            with Operators(self), self:
                sys.setprofile(self.on_event)
                try:
                    return run()
                finally:
                    sys.setprofile(None)
        finally:
            now.recorder = None
            self.work, self.divided_work = now.work - work, now.divided_work - divided_work

    def on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        file = frame.f_code.co_filename
        if self.depth or self.in_rules or file.startswith(call_sites.OWN_FILES) or file.endswith(FORWARDING):
            return
        if event == "call":
            if not frame.f_back or not frame.f_back.f_code.co_filename.endswith(FORWARDING):
                self.codes[frame.f_code] = frame.f_globals
        elif event == "c_call" and not is_pure(function):
            if self.unexplained is not None:
                self.refuse(f"it calls {self.unexplained.__name__}")
            self.unexplained = function
        elif event in ("c_return", "c_exception") and self.unexplained is not None:
            self.refuse(f"it calls {self.unexplained.__name__}")

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.unexplained = None
        if self.depth:
            return function(*args, **(kwargs or {}))
        if not any(kind is Sharded for kind in types):
            return self.record(function, args, kwargs or {})
        self.in_rules += 1
        try:
            with self:
                return dispatch(function, args, kwargs or {})
        finally:
            self.in_rules -= 1

    def new_slot(self, tensor: Tensor) -> Slot:
        slot = Slot(self.count)
        self.count += 1
        self.slots[id(tensor)] = weakref.ref(tensor), slot
        return slot

    def slot_of(self, tensor: Tensor) -> Slot:
        reference, slot = self.slots.get(id(tensor), (None, None))
        if reference is None or slot is None or reference() is not tensor:
            slot = self.new_slot(tensor)
            self.outside[slot] = tensor
        return slot

    def ignore(self, function: Any, args: Any, kwargs: Any = None) -> Any:
        self.depth += 1
        try:
            return function(*args, **(kwargs or {}))
        finally:
            self.depth -= 1

    def record(self, function: Any, args: Any, kwargs: Any) -> Any:
        if self.depth or self.refusal:
            return self.ignore(function, args, kwargs)
        is_primitive = hasattr(function, "is_primitive")
        self.depth += 1
        self.in_primitive += is_primitive
        try:
            result = function(*args, **kwargs)
            self.add_step(function, args, kwargs, result)
            return result
        except BaseException:
            self.refuse("an operation has failed")
            raise
        finally:
            self.depth -= 1
            self.in_primitive -= is_primitive

    def add_step(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, made = name_of(function), list(each_tensor(result))
        if not made and name != "__setitem__":
            if name not in METADATA.split() and not (self.in_rules and name in ASKED_BY_RULES):
                self.refuse(f"it asks a tensor for {name}")
            return
        given = map_tensors(self.slot_of, (tuple(args), dict(kwargs)))
        known = [id(tensor) for tensor in each_tensor((args, kwargs))]
        for tensor in made:
            is_new_leaf = tensor.requires_grad and tensor.is_leaf and id(tensor) not in known
            if type(tensor) is Sharded or tensor.layout != torch.strided or tensor.is_nested:
                self.refuse("it makes a tensor that is not dense")
            elif name in ("requires_grad_", "grad") or (is_new_leaf and torch.is_grad_enabled()):
                self.refuse("it makes a leaf, or reads a gradient")
        self.draws_shared |= name == "draw_whole"
        indexes = any(not each.is_floating_point() for each in each_tensor((args[1:], kwargs)))
        if indexes and any(word in name for word in READING_INDICES):
            self.refuse("it reads a tensor's values")
        shapes = [tuple(tensor.shape) for tensor in made] if indexes else None
        self.steps.append(Step(function, given[0], given[1], map_tensors(self.new_slot, result), shapes))


def plain_of(tensor: Any) -> Tensor:
    """The plain tensor that a plan takes in place of an input."""
    return tensor if type(tensor) is not Sharded else tensor.whole if tensor.mirrored else tensor.rows
