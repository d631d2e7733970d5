"""The collectives of sharded tensors. Each has its true adjoint, which is differentiable again."""

from __future__ import annotations

import array
import math
import pickle
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import Function

from _hvdshim import gpus, sites, tensors
from _hvdshim.native import ON_GPU, Array, c, ok, ref, refuse
from _hvdshim.state import job
from _hvdshim.torch.context import now, primitive
from _hvdshim.torch.placement import Placement, cut, empty_whole

BYTE = tensors.TYPES[torch.uint8]


def begin(tensor: Tensor | None = None) -> None:
    if now.alone or not job.is_here():
        where = "while a rank loads its own samples" if now.alone else "in another thread or process"
        refuse(
            f"{sites.line()} needs the other ranks' rows of a batch {where}, where they cannot be reached. "
            "Gather the tensor in the main thread first, with torch.from_numpy(tensor.cpu().numpy())"
        )
    now.divided = True
    if tensor is not None and tensor.is_cuda:
        gpus.in_use = True


def add_up(total: Tensor, site: int) -> Tensor:
    """In place, for a contiguous tensor."""
    begin(total)
    ok(c.shards_allreduce(tensors.describe(total), site))
    return total


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def exchange(function: Any, blocks: Tensor, kind: int, counts: Sequence[int], rank: int, site: int) -> None:
    begin(blocks)
    if blocks.is_cuda:
        tensors.use_gpu(blocks)
    table = array.array("q", counts)
    described = Array(blocks.data_ptr(), sum(counts), kind + ON_GPU * blocks.is_cuda)
    ok(function(ref(described), table.buffer_info()[0], len(counts), rank, site))


def sizes_of_blocks(shape: Sequence[int], placement: Placement) -> tuple[int, list[int]]:
    """A tensor reads as this many lines, each of which has a run of elements for each rank."""
    dim, outer, split = placement
    unit = math.prod(shape[dim:]) // (outer * split.total)
    return math.prod(shape[:dim]) * outer, [count * unit for count in split.counts]


def allgather(rows: Tensor, placement: Placement, site: int, depth: int | None) -> Tensor:
    whole, rank = empty_whole(rows, placement, depth, rows.device), placement.split.rank
    lines, runs = sizes_of_blocks(whole.shape, placement)
    is_direct = lines == 1 and whole.is_contiguous()
    flat = whole.view(-1) if is_direct else rows.new_empty(whole.numel())
    if flat.is_cuda:
        flat.zero_()
    blocks = flat.split([lines * run for run in runs])
    blocks[rank].view(rows.shape).copy_(rows)
    exchange(c.shards_allgather, flat, BYTE, [block.nbytes for block in blocks], rank, site)
    if is_direct:
        return whole
    joined = [block.view(lines, run) for block, run in zip(blocks, runs)]
    if whole.is_contiguous():
        torch.cat(joined, 1, out=whole.view(lines, sum(runs)))
        return whole
    return whole.copy_(torch.cat(joined, 1).view(whole.shape))


def reduce_scatter(whole: Tensor, placement: Placement, site: int) -> Tensor:
    whole = whole.to_dense()
    lines, runs = sizes_of_blocks(whole.shape, placement)
    counts, rank = [lines * run for run in runs], placement.split.rank
    flat = whole.new_empty(whole.numel())
    for block, part in zip(flat.split(counts), whole.reshape(lines, sum(runs)).split(runs, 1)):
        block.view(part.shape).copy_(part)
    exchange(c.shards_reduce_scatter, flat, tensors.TYPES[flat.dtype], counts, rank, site)
    return flat.split(counts)[rank].view(cut(whole, placement).shape).clone()


class AllReduce(Function):
    @staticmethod
    def forward(context: Any, part: Tensor, site: int) -> Tensor:
        context.set_materialize_grads(False)
        context.site = site
        return add_up(dense_copy(part), site)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        return None if gradient is None else allreduce(gradient, context.site), None


class Mean(Function):
    """The ranks' sums over their counts, in one collective."""

    @staticmethod
    def forward(context: Any, total: Tensor, count: Any, site: int) -> Tensor:
        context.set_materialize_grads(False)
        both = total.new_empty(2, dtype=torch.float64)
        both[0] = total
        both[1] = count
        whole_total, context.count = add_up(both, site).unbind()
        context.site = site
        return (whole_total / context.count).to(total.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        if gradient is None:
            return None, None, None
        # With every label ignored, PyTorch's mean is NaN and its gradient 0.
        divisor = context.count.masked_fill(context.count == 0, math.inf)
        return (allreduce(gradient, context.site) / divisor).to(gradient.dtype), None, None


class Gather(Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, placement: Placement, site: int, make: Callable[[], Tensor]
    ) -> Tensor:
        context.set_materialize_grads(False)
        context.placement, context.site = placement, site
        return make().detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        rows = None if gradient is None else ReduceScatter.apply(gradient, context.placement, context.site)
        return rows, None, None, None


class ReduceScatter(Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, placement: Placement, site: int) -> Tensor:
        context.set_materialize_grads(False)
        context.placement, context.site = placement, site
        return reduce_scatter(whole, placement, site)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        return (
            None if gradient is None else gather(gradient, context.placement, context.site, None),
            None,
            None,
        )


def is_tracked(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


@primitive
def allreduce(part: Tensor, site: int) -> Tensor:
    if part.is_sparse:
        return allreduce(part.to_dense(), site).to_sparse(part.sparse_dim())
    return AllReduce.apply(part, site) if is_tracked(part) else add_up(dense_copy(part), site)


@primitive
def mean(total: Tensor, count: Any, site: int) -> Tensor:
    return Mean.apply(total, count, site)


@primitive
def gather(rows: Tensor, placement: Placement, site: int, depth: int | None) -> Tensor:
    """The copy stands for the tensor itself, so it keeps its place in autograd whatever the current mode."""
    if not rows.requires_grad and not torch.is_inference_mode_enabled():
        return allgather(rows, placement, site, depth)
    with torch.inference_mode(False), torch.enable_grad():
        return Gather.apply(rows, placement, site, lambda: allgather(rows, placement, site, depth))


def attach(rows: Tensor, placement: Placement, whole: Tensor) -> Tensor:
    """An alias of `whole`, whose gradient goes to `rows`."""
    return Gather.apply(rows, placement, sites.site(), lambda: whole)


def gather_numbers(number: int) -> list[int]:
    numbers = [0] * c.policy.size
    numbers[c.policy.rank] = number
    table = array.array("q", numbers)
    begin()
    ok(
        c.shards_allreduce(
            ref(Array(table.buffer_info()[0], len(table), tensors.TYPES[torch.int64])), sites.site()
        )
    )
    return list(table)


def gather_objects(value: Any) -> list[Any]:
    data = pickle.dumps(value)
    counts = gather_numbers(len(data))
    joined, first = bytearray(sum(counts)), sum(counts[: c.policy.rank])
    joined[first : first + len(data)] = data
    exchange(
        c.shards_allgather,
        torch.frombuffer(joined, dtype=torch.uint8),
        BYTE,
        counts,
        c.policy.rank,
        sites.site(),
    )
    return [pickle.loads(joined[sum(counts[:rank]) :][:count]) for rank, count in enumerate(counts)]
