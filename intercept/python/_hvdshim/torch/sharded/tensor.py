"""The sharded tensor: a shell of the global shape, with no storage. Autograd runs on the rows inside.

An operation without a rule runs on a gathered copy. If its result is an alias of that copy, as `x[0]` and
`x.numpy()` are, later writes through either must show in both. So the tensor and all its views then become
*mirrored*: a replicated tensor is their value from then on, and a rule cuts its rows from that. A tensor
that was replicated before it entered a model is mirrored from the start.
"""

from __future__ import annotations

import copy
import ctypes
import math
import operator
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.native import refuse
from _hvdshim.torch.sharded import collectives, operand_check
from _hvdshim.torch.sharded.context import forbid_replay, unrecorded
from _hvdshim.torch.sharded.placement import Placement, cut, depth_in, empty_whole, global_shape, is_thin

NO_MEMORY = (
    "hvdshim: C++ code wants the memory of a batch that is divided among the ranks; call it from an "
    "autograd.Function, or register it as a PyTorch operator"
)


class Source(NamedTuple):
    """How a view comes from its parent, in terms of global shapes."""

    parent: Sharded
    function: Any
    args: Any
    kwargs: Any
    item: int | None  # the view's index, if the function has several results

    def apply(self, parent: Tensor) -> Tensor:
        result = self.function(parent, *self.args, **self.kwargs)
        return result if self.item is None else result[self.item]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_tensors(function, item) for item in value])
    if kind is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)) and any(True for _ in each_tensor(value)):
        return getattr(kind, "_make", kind)([map_tensors(function, item) for item in value])
    if kind is slice:
        return slice(*map_tensors(function, (value.start, value.stop, value.step)))
    return value


def each_tensor(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from each_tensor(item)


class LikeTensor(type(Tensor)):  # type: ignore[misc]
    """Makes Sharded compare equal to Tensor, since a program may test `type(x) == torch.Tensor`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    __hash__ = type.__hash__


class Node:
    """Wraps a batch's grad_fn to refuse hooks, which would see only one rank's rows."""

    def __init__(self, node: Any) -> None:
        self.node = node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            refuse(
                f"{call_sites.line()} registers a hook on a batch's grad_fn; "
                "register it on the tensor instead"
            )
        return getattr(self.node, name)

    def __repr__(self) -> str:
        return repr(self.node)


class Sharded(Tensor, metaclass=LikeTensor):
    """dispatch.py adds __torch_function__, __torch_dispatch__ and `data`."""

    __slots__ = ("depth", "global_shape", "mirrored", "placement", "rows", "source", "whole")

    rows: Tensor  # this rank's rows; `whole` itself if the tensor was mirrored from the start
    placement: Placement
    global_shape: tuple[int, ...]
    depth: int | None  # set for a thin tensor that is not a view: see find_depths in dispatch.py
    source: Source | None
    mirrored: list[int]  # shared with the views; empty, or the mirror's version when it was made
    whole: Any  # the mirror, once it has been needed

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.global_shape)

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.global_shape) if dim is None else self.global_shape[dim]

    def dim(self) -> int:
        return len(self.global_shape)

    def numel(self) -> int:
        return math.prod(self.global_shape)

    def __len__(self) -> int:
        return self.global_shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(list(mirror(self)))

    def __repr__(self) -> str:
        return repr(whole(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return whole(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        if self.mirrored:
            return copy.deepcopy(holder_of(self) if self.rows is self.whole else mirror(self).detach(), memo)
        return wrap(copy.deepcopy(self.rows, memo), self.placement)

    def backward(
        self, gradient: Any = None, retain_graph: Any = None, create_graph: bool = False, inputs: Any = None
    ) -> None:
        torch.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def requires_grad_(self, requires_grad: bool = True) -> Sharded:
        holder = holder_of(self).requires_grad_(requires_grad)
        if holder is not self.whole:
            holder.is_shard = True  # a gradient of rows must not be summed over the ranks
        return self

    @property
    def requires_grad(self) -> bool:
        return bool(holder_of(self).requires_grad)

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    @property
    def grad(self) -> Any:
        holder = holder_of(self)
        gradient = holder.grad
        return gradient if gradient is None or holder is self.whole else wrap(gradient, self.placement)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        holder = holder_of(self)
        if gradient is not None:
            gradient = whole(gradient) if holder is self.whole else take_rows(gradient, self.placement)
        holder.grad = gradient

    def _set_data(self, value: Tensor) -> None:
        forbid_replay("it replaces a tensor's data")
        holder = holder_of(self)
        if holder is self.whole:
            holder.data = mirror(value)
            self.rows = holder
        elif value.shape != self.shape:
            refuse(f"{call_sites.line()} gives a batch other data of another shape, which cannot be followed")
        else:
            holder.data = take_rows(value, self.placement)
            self.source, self.mirrored, self.whole = None, [], None
        self.global_shape = tuple(value.shape)

    ndim = property(dim)
    ndimension, nelement = dim, numel
    is_leaf = property(lambda self: holder_of(self).is_leaf)
    grad_fn = property(lambda self: holder_of(self).grad_fn and Node(holder_of(self).grad_fn))
    _version = property(lambda self: holder_of(self)._version)
    nbytes = property(lambda self: self.numel() * self.rows.element_size())
    T = property(lambda self: self.permute(*reversed(range(self.ndim))))
    mT = property(lambda self: self.transpose(-1, -2))


OF_THE_ROWS = """dtype device layout itemsize is_cpu is_cuda is_meta is_mps is_xla is_xpu is_sparse
    is_sparse_csr is_nested is_quantized is_mkldnn"""
for _name in OF_THE_ROWS.split():
    setattr(Sharded, _name, property(operator.attrgetter(f"rows.{_name}")))

_make = Tensor._make_wrapper_subclass


def find_storage_dropper() -> Callable[[Tensor, str], None]:
    """For PyTorch 2.1, which would hand an extension a null pointer. With the storage released, asking for
    the data raises an error. So does asking for the storage, once a flag is set that Python cannot reach."""
    release = ctypes.PyDLL("libc10.so")["_ZN3c1010TensorImpl17release_resourcesEv"]
    release.argtypes, release.restype = [ctypes.c_void_p], None
    # In a TensorImpl, the flags follow the number of elements, the type and the device.
    probe = torch.empty(3, 4111, device="meta")
    words = ctypes.cast(probe._cdata, ctypes.POINTER(ctypes.c_int64))
    flags_at = next(at for at in range(32) if words[at] == probe.numel()) * 8 + 13

    def drop(tensor: Tensor, _: str) -> None:
        with torch._C.DisableTorchFunction():
            address = tensor._cdata
        release(address)
        ctypes.c_uint8.from_address(address + flags_at).value |= 2

    return drop


_forbid_memory = getattr(torch._C, "_set_storage_access_error_msg", None) or find_storage_dropper()


def wrap(rows: Tensor, placement: Placement, shape: tuple[int, ...] | None = None) -> Sharded:
    shape = shape or global_shape(rows, placement)
    tensor: Sharded = _make(Sharded, shape, dtype=rows.dtype, device=rows.device)
    tensor.rows, tensor.placement, tensor.global_shape = rows, placement, shape
    tensor.source = tensor.whole = tensor.depth = None
    tensor.mirrored = []
    _forbid_memory(tensor, NO_MEMORY)
    return tensor


def shard(replicated: Tensor, placement: Placement) -> Sharded:
    """Wraps a replicated tensor as a mirrored one, so that rules run on its rows."""
    tensor = wrap(replicated, placement, tuple(replicated.shape))
    tensor.whole, tensor.mirrored = replicated, [-1]
    tensor.__dict__ = replicated.__dict__  # type: ignore[misc]
    return tensor


def as_view(view: Sharded, source: Source) -> Sharded:
    view.source, view.mirrored = source, source.parent.mirrored
    return view


def is_watched(rows: Tensor) -> bool:
    """Whether the program has asked for this very tensor's gradient."""
    return bool(rows.requires_grad and (rows.is_leaf or rows.retains_grad or rows._backward_hooks))


def mirror(tensor: Any, gathered: Tensor | None = None) -> Tensor:
    """Returns the replicated tensor that holds this tensor's value from now on, and gathers it if need be."""
    if type(tensor) is not Sharded:
        return tensor
    if tensor.whole is not None:
        return tensor.whole
    forbid_replay("it takes an alias of a gathered tensor")
    rows = tensor.rows
    # A parent whose `.data` was replaced no longer shares memory with its views.
    if tensor.source is None or tensor.source.parent.mirrored is not tensor.mirrored:
        tensor.whole = gather(tensor) if gathered is None else gathered
        tensor.mirrored.append(tensor.whole._version)
        return tensor.whole
    parent = mirror(tensor.source.parent)
    if tensor.source.parent.placement.dim < 0:
        refuse(
            f"{call_sites.line()} uses a view of a batch that has since been reshaped in place; use a copy"
        )
    with torch.inference_mode(False), torch.set_grad_enabled(rows.requires_grad):
        view = tensor.source.apply(parent)
        tensor.whole = collectives.attach(rows, tensor.placement, view) if is_watched(rows) else view
    return tensor.whole


def holder_of(tensor: Sharded) -> Tensor:
    """The plain tensor that stands for this one in autograd."""
    return tensor.rows if not tensor.mirrored or is_watched(tensor.rows) else mirror(tensor)


def whole(tensor: Any) -> Any:
    """The global value, for reading."""
    if type(tensor) is not Sharded:
        return tensor
    if tensor.mirrored or tensor.whole is not None:
        return mirror(tensor)
    return gather(tensor)


def fit(tensor: Tensor, placement: Placement) -> Tensor:
    """This rank's rows of any tensor, for reading."""
    if type(tensor) is Sharded and tensor.placement == placement and not tensor.mirrored:
        return tensor.rows
    return cut(whole(tensor), placement)


def take_rows(tensor: Tensor, placement: Placement) -> Tensor:
    """`fit` for use outside a rule, where nothing else compares a replicated tensor between the ranks."""
    if type(tensor) is not Sharded or tensor.mirrored:
        operand_check.note_tensor(mirror(tensor), math.prod(tensor.shape))
    return fit(tensor, placement)


@unrecorded
def meta(tensor: Sharded) -> Tensor:
    """A meta tensor with the shape and the strides that the tensor would have in one process."""
    if tensor.whole is not None:
        return torch.empty_strided(tensor.whole.shape, tensor.whole.stride(), device="meta")
    if tensor.source is not None:
        return tensor.source.apply(meta(tensor.source.parent))
    return empty_whole(tensor.rows, tensor.placement, tensor.depth, "meta")


@unrecorded
def depth_of(tensor: Sharded) -> int | None:
    placement = tensor.placement
    return depth_in(meta(tensor), placement.dim) if is_thin(tensor.global_shape, placement) else None


def gather(tensor: Sharded) -> Tensor:
    return collectives.gather(tensor.rows, tensor.placement, call_sites.site(), depth_of(tensor))
