"""Collectives and digests on PyTorch's plain tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from _hvdshim.native import ON_GPU, Array, c, ok, ref, refuse, type_named

SUMMABLE = "float16 bfloat16 float32 float64 complex64 complex128 uint8 int64"
TYPES = {getattr(torch, name): type_named(name) for name in SUMMABLE.split()}
SAMPLE_BYTES = 1 << 16

is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


def is_fake_or_wrapped(tensor: Tensor) -> bool:
    """Whether this is one of the tensors without memory that tracing and vmap pass around."""
    dispatched = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return bool(dispatched or is_wrapped(tensor) or torch._is_functional_tensor(tensor))


def has_fake(values: Iterable[Any]) -> bool:
    """Whether there is such a tensor among the values. A sharded one does not count."""
    return any(
        isinstance(value, Tensor) and not hasattr(value, "placement") and is_fake_or_wrapped(value)
        for value in values
    )


def is_traced(inputs: Iterable[Any]) -> bool:
    """Whether a call with these inputs is being traced, or transformed by torch.func."""
    is_transformed = torch._C._functorch.peek_interpreter_stack() is not None
    return bool(is_transformed or torch._C._get_tracing_state() or has_fake(inputs))


def is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or not (value.is_cpu or value.is_cuda):
        return False
    return value.layout == torch.strided and not value.is_nested and not is_fake_or_wrapped(value)


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def stream_of(tensor: Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.get_device()).cuda_stream) if tensor.is_cuda else 0


def is_capturing() -> bool:
    return bool(torch.backends.cuda.is_built() and torch.cuda.is_current_stream_capturing())


@functools.lru_cache(None)
def make_room() -> None:
    """Called once, before the GPUs connect. NCCL cannot allocate what PyTorch keeps in its cache."""
    torch.cuda.empty_cache()


def use_gpu(tensor: Tensor) -> None:
    ok(c.distribute_use_gpu(tensor.get_device(), stream_of(tensor)))
    make_room()


def type_of(tensor: Tensor) -> int:
    return int(TYPES[tensor.dtype] + ON_GPU * tensor.is_cuda)


def describe(tensor: Tensor) -> Any:
    if tensor.is_cuda:
        use_gpu(tensor)
    if tensor.dtype not in TYPES:
        refuse(f"cannot add up tensors of type {tensor.dtype}")
    return ref(Array(tensor.data_ptr(), tensor.numel(), type_of(tensor)))


def digest(tensors: Iterable[Any], limit: int | None = None) -> int:
    total = 0
    for tensor in filter(is_plain, tensors):
        dense = tensor.detach().contiguous()
        if dense.is_cuda:
            dense = dense.view(-1)[: limit and limit // dense.element_size()].cpu()
        size = dense.numel() * dense.element_size()
        total = c.digest_sample(total, dense.data_ptr(), size, limit or 0)
    return total


def allreduce(tensor: Tensor) -> Tensor:
    """The sum over the ranks, in a new tensor."""
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    ok(c.distribute_sum(describe(total)))
    return total


def broadcast(tensor: Tensor) -> None:
    dense = tensor.data.contiguous().cpu()
    ok(c.distribute_broadcast(dense.data_ptr(), dense.numel() * dense.element_size()))
    if tensor.is_cuda or not tensor.is_contiguous():
        tensor.data.copy_(dense)


def gather(rows: Tensor) -> Tensor:
    """Returns all ranks' rows in rank order."""
    before = torch.zeros((), dtype=torch.int64, device="cpu")
    count = ok(c.distribute_span(len(rows), before.data_ptr()))
    whole = rows.new_zeros((count, *rows.shape[1:]), device="cpu")
    whole[int(before) : int(before) + len(rows)] = rows
    ok(c.distribute_sum(ref(Array(whole.data_ptr(), whole.nbytes, TYPES[torch.uint8]))))
    return whole.to(rows.device)


def nodes_of(outputs: Iterable[Any]) -> Iterator[Any]:
    """The autograd nodes behind some tensors or gradient edges."""
    waiting = [getattr(output, "node", None) or getattr(output, "grad_fn", None) for output in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [edge for edge, _ in node.next_functions]


def graph_leaves(outputs: Iterable[Any]) -> Iterator[Tensor]:
    return (node.variable for node in nodes_of(outputs) if hasattr(node, "variable"))
