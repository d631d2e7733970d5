"""The collectives of sharded tensors. The backward of each is its adjoint, which is differentiable too."""

from __future__ import annotations

import array
import math
import pickle
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import Function

from _hvdshim import call_sites
from _hvdshim.native import ON_GPU, Array, c, ok, ref, refuse
from _hvdshim.step_state import job
from _hvdshim.torch import cuda_setup, tensors
from _hvdshim.torch.sharded import operand_check
from _hvdshim.torch.sharded.context import now, primitive
from _hvdshim.torch.sharded.placement import Placement, cut, empty_whole

BYTE = tensors.TYPES[torch.uint8]


def begin(tensor: Tensor | None = None) -> None:
    if now.alone or not job.speaks():
        where = "while a rank loads its own samples" if now.alone else "in another thread or process"
        refuse(
            f"{call_sites.line()} needs the other ranks' rows of a batch {where}, where they cannot be "
            "reached. Gather the tensor in the main thread first, with "
            "torch.from_numpy(tensor.cpu().numpy())"
        )
    now.divided = True
    if now.pending:
        operand_check.note_pending()
    if now.in_module and not (now.recomputed or now.is_holding):  # another rank may be replaying
        now.is_holding = True
        c.operands_hold()
    if tensor is not None and tensor.is_cuda:
        cuda_setup.in_use = True


def allreduce_in_place(total: Tensor, site: int) -> Tensor:
    """`total` must be contiguous."""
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
    """Views a tensor as a matrix. Returns the number of lines, and each rank's elements in a line."""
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
        return allreduce_in_place(dense_copy(part), site)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        return None if gradient is None else allreduce(gradient, context.site), None


class Mean(Function):
    """Divides the sum of the ranks' totals by the sum of their counts, with one collective."""

    @staticmethod
    def forward(context: Any, total: Tensor, count: Any, site: int) -> Tensor:
        context.set_materialize_grads(False)
        both = total.new_empty(2, dtype=torch.float64)
        both[0] = total
        both[1] = count
        whole_total, context.count = allreduce_in_place(both, site).unbind()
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
        whole = None if gradient is None else gather(gradient, context.placement, context.site, None)
        return whole, None, None


def is_adjoint(node: Any) -> bool:
    """Whether an autograd node is the backward of one of these collectives."""
    return getattr(node, "_forward_cls", None) in (AllReduce, Mean, Gather, ReduceScatter)


def is_tracked(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


@primitive
def allreduce(part: Tensor, site: int) -> Tensor:
    if part.is_sparse:
        return allreduce(part.to_dense(), site).to_sparse(part.sparse_dim())
    return AllReduce.apply(part, site) if is_tracked(part) else allreduce_in_place(dense_copy(part), site)


@primitive
def mean(total: Tensor, count: Any, site: int) -> Tensor:
    return Mean.apply(total, count, site)


@primitive
def gather(rows: Tensor, placement: Placement, site: int, depth: int | None) -> Tensor:
    """The gathered copy stands for the tensor itself, so it stays in the graph even under no_grad."""
    if not rows.requires_grad and not torch.is_inference_mode_enabled():
        return allgather(rows, placement, site, depth)
    with torch.inference_mode(False), torch.enable_grad():
        return Gather.apply(rows, placement, site, lambda: allgather(rows, placement, site, depth))


def attach(rows: Tensor, placement: Placement, whole: Tensor) -> Tensor:
    """An alias of `whole`, whose gradient goes to `rows`."""
    return Gather.apply(rows, placement, call_sites.site(), lambda: whole)


def gather_numbers(number: int) -> list[int]:
    numbers = [0] * c.policy.size
    numbers[c.policy.rank] = number
    table = array.array("q", numbers)
    begin()
    described = Array(table.buffer_info()[0], len(table), tensors.TYPES[torch.int64])
    ok(c.shards_allreduce(ref(described), call_sites.site()))
    return list(table)


def gather_objects(value: Any) -> list[Any]:
    data = pickle.dumps(value)
    counts = gather_numbers(len(data))
    joined, first = bytearray(sum(counts)), sum(counts[: c.policy.rank])
    joined[first : first + len(data)] = data
    blocks = torch.frombuffer(joined, dtype=torch.uint8)
    exchange(c.shards_allgather, blocks, BYTE, counts, c.policy.rank, call_sites.site())
    return [pickle.loads(joined[sum(counts[:rank]) :][:count]) for rank, count in enumerate(counts)]
