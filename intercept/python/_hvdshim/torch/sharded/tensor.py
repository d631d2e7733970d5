"""The sharded tensor: a shell of the global shape, with no storage. Autograd runs on the rows inside.

An operation without a rule runs on a gathered copy. If its result is an alias of that copy, as `x[0]` and
`x.numpy()` are, later writes through either must show in both. So the tensor and all its views then become
*mirrored*: a replicated tensor is their value from then on, and a rule cuts its rows from that. A tensor
that was replicated before it entered a model is mirrored from the start.
"""

from __future__ import annotations

import copy
import math
import operator
from typing import Any, Callable, Iterator, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from _hvdshim import sites
from _hvdshim.native import refuse
from _hvdshim.state import job
from _hvdshim.torch import collectives, strides
from _hvdshim.torch.context import forbid_replay, now, unrecorded
from _hvdshim.torch.placement import Placement, cut, empty_whole, global_shape, is_thin

Rule = Callable[[Any, Any, Any], Any]

RULES: dict[Any, Rule] = {}
VIEWS: set[Any] = set()  # functions with a rule whose result may be an alias of their first argument
WRITES: set[Any] = set()  # and those that change it
DESCRIBING: dict[Any, Rule] = {}  # rules that need no values, and so serve mirrored tensors too

NO_MEMORY = (
    "hvdshim: C++ code wants the memory of a batch that is divided among the ranks; call it from an "
    "autograd.Function, or register it as a PyTorch operator"
)


class Miss(Exception):
    """The rule does not apply, so the operation gathers."""


class Source(NamedTuple):
    """How a view comes from its parent, in terms of global shapes."""

    parent: Sharded
    function: Any
    args: Any
    kwargs: Any
    item: int | None  # among several results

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
    """A program may test `type(x) == torch.Tensor`."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    __hash__ = type.__hash__


class Node:
    """In place of autograd's, whose hooks would see one rank's rows."""

    def __init__(self, node: Any) -> None:
        self.node = node

    def __getattr__(self, name: str) -> Any:
        if name in ("register_hook", "register_prehook"):
            refuse(f"{sites.line()} registers a hook on a batch's grad_fn; register it on the tensor instead")
        return getattr(self.node, name)

    def __repr__(self) -> str:
        return repr(self.node)


class Sharded(Tensor, metaclass=LikeTensor):
    __slots__ = ("depth", "global_shape", "mirrored", "placement", "rows", "source", "whole")

    rows: Tensor  # of a tensor that was mirrored from the start, `whole` itself
    placement: Placement
    global_shape: tuple[int, ...]
    depth: int | None  # of a thin tensor that is no view: see strides.py
    source: Source | None
    mirrored: list[int]  # shared with its views. Empty, or the mirror's version when it was made.
    whole: Any  # the mirror, once it has been needed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached by what skips __torch_function__, such as torch.tensor(x) and C++ extensions."""
        forbid_replay("it calls an operator from C++")
        sharded = [tensor for tensor in each_tensor((args, kwargs)) if type(tensor) is Sharded]
        if function is not torch.ops.aten.detach.default and any(map(may_lose_gradient, sharded)):
            refuse(f"{sites.line()} passes a batch to {function} from C++, where its gradient would be lost")
        return map_tensors(whole, on_whole(function, args, kwargs or {}))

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
            holder.is_shard = True  # its gradient is not to be summed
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
            gradient = whole(gradient) if holder is self.whole else fit(gradient, self.placement)
        holder.grad = gradient

    @property
    def data(self) -> Tensor:
        return dispatch(data_of, (self,), {})

    @data.setter
    def data(self, value: Tensor) -> None:
        forbid_replay("it replaces a tensor's data")
        holder = holder_of(self)
        if holder is self.whole:
            holder.data = mirror(value)
            self.rows = holder
        elif value.shape != self.shape:
            refuse(f"{sites.line()} gives a batch other data of another shape, which cannot be followed")
        else:
            holder.data = fit(value, self.placement)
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
_forbid_memory = getattr(torch._C, "_set_storage_access_error_msg", None)
REFUSES_MEMORY = _forbid_memory is not None


def may_lose_gradient(tensor: Sharded) -> bool:
    """An autograd function in C++ runs with gradients off. One in Python is followed."""
    return tensor.requires_grad and (torch.is_grad_enabled() or not now.recomputed)


def data_of(tensor: Tensor) -> Tensor:
    return tensor.data


def wrap(rows: Tensor, placement: Placement, shape: tuple[int, ...] | None = None) -> Sharded:
    shape = shape or global_shape(rows, placement)
    tensor: Sharded = _make(Sharded, shape, dtype=rows.dtype, device=rows.device)
    tensor.rows, tensor.placement, tensor.global_shape = rows, placement, shape
    tensor.source = tensor.whole = tensor.depth = None
    tensor.mirrored = []
    if _forbid_memory is not None:
        _forbid_memory(tensor, NO_MEMORY)
    return tensor


def shard(replicated: Tensor, placement: Placement) -> Sharded:
    """The same tensor, for rules to run on its rows."""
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
    """The replicated tensor that holds this one's value from now on."""
    if type(tensor) is not Sharded:
        return tensor
    if tensor.whole is not None:
        return tensor.whole
    forbid_replay("it takes an alias of a gathered tensor")
    rows = tensor.rows
    # A parent that has been given other data has left the family.
    if tensor.source is None or tensor.source.parent.mirrored is not tensor.mirrored:
        tensor.whole = gather(tensor) if gathered is None else gathered
        tensor.mirrored.append(tensor.whole._version)
        return tensor.whole
    parent = mirror(tensor.source.parent)
    if tensor.source.parent.placement.dim < 0:
        refuse(f"{sites.line()} uses a view of a batch that has since been reshaped in place; use a copy")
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


@unrecorded
def meta(tensor: Sharded) -> Tensor:
    """A tensor without data that has the shape and the strides of one process's."""
    if tensor.whole is not None:
        return torch.empty_strided(tensor.whole.shape, tensor.whole.stride(), device="meta")
    if tensor.source is not None:
        return tensor.source.apply(meta(tensor.source.parent))
    return empty_whole(tensor.rows, tensor.placement, tensor.depth, "meta")


def has_single_rows(tensor: Sharded) -> bool:
    return is_thin(tensor.global_shape[tensor.placement.dim], tensor.placement.split)


@unrecorded
def depth_of(tensor: Sharded) -> int | None:
    return strides.depth_of(meta(tensor), tensor.placement.dim) if has_single_rows(tensor) else None


def gather(tensor: Sharded) -> Tensor:
    return collectives.gather(tensor.rows, tensor.placement, sites.site(), depth_of(tensor))


@unrecorded
def find_depths(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    given, results = list(each_tensor((args, kwargs))), list(each_tensor(result))
    made = [each for each in results if type(each) is Sharded and each.source is None and not each.mirrored]
    made = [each for each in made if has_single_rows(each) and not any(each is other for other in given)]
    if not made:
        return
    strides_of = {id(each): (meta(each) if type(each) is Sharded else each).stride() for each in given}

    def describe(tensor: Tensor) -> Any:
        return tensor.shape, strides_of[id(tensor)], tensor.dtype

    def without_data(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, strides_of[id(tensor)], dtype=tensor.dtype, device="meta")

    found = strides.results_without_data(
        repr((function, map_tensors(describe, (args, kwargs)))),
        lambda: list(
            each_tensor(function(*map_tensors(without_data, args), **map_tensors(without_data, kwargs)))
        ),
    )
    for at, tensor in enumerate(results):
        if any(tensor is each for each in made) and (found or given[0].shape == tensor.shape):
            tensor.depth = strides.depth_of(
                found[at] if found else without_data(given[0]), tensor.placement.dim
            )


def is_alias(result: Any, tensor: Tensor) -> bool:
    return any(
        type(each) is not Sharded and each.layout == torch.strided and torch._C._is_alias_of(each, tensor)
        for each in each_tensor(result)
    )


def on_whole(function: Any, args: Any, kwargs: Any) -> Any:
    """Runs any operation as one process would."""
    taken: dict[int, tuple[Sharded, Tensor, int | None]] = {}

    def take(tensor: Any) -> Any:
        if type(tensor) is not Sharded:
            return tensor
        if id(tensor) not in taken:
            value = whole(tensor)
            taken[id(tensor)] = tensor, value, None if value is tensor.whole else value._version
        return taken[id(tensor)][1]

    if "_norm" in getattr(function, "__name__", ""):  # these change running statistics, and not their version
        map_tensors(mirror, (args[1:], kwargs))
    whole_args = map_tensors(take, args)
    result = function(*whole_args, **map_tensors(take, kwargs))
    is_stale = False
    for tensor, value, version in taken.values():
        is_reshaped = value.shape != tensor.global_shape
        if version is not None and (is_reshaped or (result is not value and is_alias(result, value))):
            is_stale |= mirror(tensor, value) is not value
        elif version is not None and version != value._version:
            tensor.rows.copy_(cut(value, tensor.placement))
        if is_reshaped and tensor.whole is value:
            forbid_replay("it changes a shape in place")
            tensor.global_shape = tuple(value.shape)
            tensor.placement = Placement(-1, *tensor.placement[1:])  # no rule applies to it any more
        result = tensor if result is value else result
    # A view's mirror comes from its base, and not from the copy that has been used.
    return on_whole(function, args, kwargs) if is_stale else result


def on_mirrored(rule: Rule, function: Any, args: Any, kwargs: Any) -> Any:
    """Rules see only tensors with rows, so those of mirrored ones are cut for the call."""
    if now.alone or not job.is_here():  # no other rank would have the rest of the result
        raise Miss
    first = args[0]
    is_first = type(first) is Sharded and bool(first.mirrored)
    if is_first and (function in WRITES or kwargs.get("inplace")):
        raise Miss

    def with_rows(tensor: Any) -> Any:
        if type(tensor) is not Sharded or not tensor.mirrored:
            return tensor
        value = mirror(tensor)
        if tensor.placement.dim < 0:
            return value
        part = wrap(cut(value, tensor.placement), tensor.placement, tensor.global_shape)
        part.whole = value
        return part

    parts = map_tensors(with_rows, args)
    result = rule(function, parts, map_tensors(with_rows, kwargs))
    if not is_first:
        return result
    if result is parts[0]:
        return first
    if function not in VIEWS or not any(
        type(each) is Sharded and each.source for each in each_tensor(result)
    ):
        return result
    placements = (each.placement for each in each_tensor(result))
    return map_tensors(lambda view: shard(view, next(placements)), function(first.whole, *args[1:], **kwargs))


def has_mirrored(values: Any) -> bool:
    for value in values:
        kind = type(value)
        if value.mirrored if kind is Sharded else (kind is tuple or kind is list) and has_mirrored(value):
            return True
    return False


def dispatch(function: Any, args: Any, kwargs: Any) -> Any:
    rule = RULES.get(function)
    try:
        if rule is None:
            rule = DESCRIBING.get(function)
            if rule is not None and args:
                return rule(function, args, kwargs)
        # The collectives carry no tangents.
        elif args and (not kwargs or kwargs.get("out") is None) and forward_ad._current_level < 0:
            if has_mirrored(args) or (kwargs and has_mirrored(kwargs.values())):
                result = on_mirrored(rule, function, args, kwargs)
            else:
                result = rule(function, args, kwargs)
            if type(result) is not Sharded or (result.source is None and has_single_rows(result)):
                find_depths(function, args, kwargs, result)
            return result
    except Miss:
        pass
    return on_whole(function, args, kwargs)
