"""Tensors as the library sees them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from _hvdshim.native import ON_GPU, Array, c, ok, ref, refuse

TYPES = {
    dtype: c.type_named(name.encode())
    for dtype, name in {
        torch.float16: "f16",
        torch.bfloat16: "bf16",
        torch.float32: "f32",
        torch.float64: "f64",
        torch.complex64: "complex f32",
        torch.complex128: "complex f64",
        torch.uint8: "u8",
        torch.int64: "i64",
    }.items()
}
SPARSE = c.type_named(b"sparse")  # one past the last
SAMPLE_BYTES = 1 << 16


def is_stand_in(tensor: Tensor) -> bool:
    """Tracing and vmap pass tensors around that have no memory of their own."""
    dispatched = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return bool(
        dispatched
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
    )


def is_plain(value: object) -> bool:
    if not isinstance(value, Tensor) or not (value.is_cpu or value.is_cuda):
        return False
    return value.layout == torch.strided and not value.is_nested and not is_stand_in(value)


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def stream_of(tensor: Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.get_device()).cuda_stream) if tensor.is_cuda else 0


def use_gpu(tensor: Tensor) -> None:
    ok(c.replica_use_gpu(tensor.get_device(), stream_of(tensor)))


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


def add_up(tensor: Tensor) -> Tensor:
    """The sum over the ranks, in a new tensor."""
    total = tensor.detach().clone(memory_format=torch.contiguous_format)
    ok(c.replica_sum(describe(total)))
    return total


def broadcast(tensor: Tensor) -> None:
    dense = tensor.data.contiguous().cpu()
    ok(c.replica_broadcast(dense.data_ptr(), dense.numel() * dense.element_size()))
    if tensor.is_cuda or not tensor.is_contiguous():
        tensor.data.copy_(dense)


def gather(rows: Tensor) -> Tensor:
    """Every rank's rows, in the order of the ranks."""
    before = torch.zeros((), dtype=torch.int64, device="cpu")
    whole = rows.new_zeros((ok(c.replica_span(len(rows), before.data_ptr())), *rows.shape[1:]), device="cpu")
    whole[int(before) : int(before) + len(rows)] = rows
    ok(c.replica_sum(ref(Array(whole.data_ptr(), whole.numel() * whole.element_size(), TYPES[torch.uint8]))))
    return whole.to(rows.device)
