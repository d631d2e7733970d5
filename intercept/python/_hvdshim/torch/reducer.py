"""Hands the gradients of one backward pass to the library, as early as is safe."""

from __future__ import annotations

import array
import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from _hvdshim import parameters, tensors
from _hvdshim.native import FIELDS, ON_GPU, Pass, c, ok, refuse
from _hvdshim.state import job
from _hvdshim.tensors import SPARSE, TYPES, stream_of, type_of, use_gpu


def read_use_count(storage: int) -> int:
    return ctypes.c_uint32.from_address(storage + ctypes.sizeof(ctypes.c_void_p)).value


# Older builds without CUDA lack the function. The count follows the pointer to the virtual table.
use_count = getattr(torch._C, "_storage_Use_Count", read_use_count)


def users_of(tensor: Tensor) -> int:
    return int(use_count(tensor.untyped_storage()._cdata))


def count_for_one_user() -> int:
    """-1, which makes every tensor look shared, if the count does not behave as one."""
    probe = torch.empty(1, device="cpu")
    alone, view = users_of(probe), probe.view(1)
    return alone if users_of(view) == alone + 1 else -1


ONE_USER = count_for_one_user()


def make_summable(gradient: Tensor, parameter: Tensor, scale: float) -> Tensor:
    """One that is laid out as on the other ranks, and whose memory nothing else reads."""
    if gradient.requires_grad:
        gradient = gradient.detach().clone()
    alike = (gradient.is_contiguous() and parameter.is_contiguous()) or gradient.stride() == torch.empty_like(
        parameter, device="meta"
    ).stride()
    # Backward may have passed one tensor both to the parameter and onward.
    written = scale != 1 or gradient.is_cuda or gradient.nbytes >= c.policy.large_bytes
    if not alike or (written and users_of(gradient) > ONE_USER):
        gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
    return gradient if scale == 1 or gradient.is_cuda else gradient.mul_(scale)


def add_up_sparse(gradient: Tensor | None, parameter: Tensor, scale: float) -> Tensor:
    dims = 0 if gradient is None else gradient.sparse_dim()
    dims = int(tensors.gather(torch.tensor([dims], device="cpu")).max())
    if gradient is None:
        indices, values = (
            torch.empty((dims, 0), dtype=torch.int64, device=parameter.device),
            parameter.new_empty((0, *parameter.shape[dims:])),
        )
    else:
        indices, values = gradient._indices(), gradient._values() * scale
    total = torch.sparse_coo_tensor(
        tensors.gather(indices.t()).t().contiguous(),
        tensors.gather(values),
        parameter.shape,
        check_invariants=False,
    )
    # A GPU adds repeated rows to the weights in any order, so the ranks would round differently.
    return total.coalesce() if total.is_cuda else total


class Exchange:
    """A gradient on its way is taken from its parameter, so that autograd cannot add to it meanwhile."""

    def __init__(self, plan: Pass, in_backward: bool, sets_aside: bool) -> None:
        self.before, self.after = plan.before_sum, plan.after_sum
        self.stretch = 1 / plan.root if plan.root else 0.0
        self.more = 0
        self.replaced = False  # some gradient is summed in a copy
        self.parameters: list[Any] = [reference() for reference in parameters.references]
        self.offered: dict[int, Tensor] = {}
        self.waiting: list[tuple[int, int]] = []  # with the stream that has written it
        self.on_gpu: Tensor | None = None  # any parameter that is
        self.summed: list[int] = []
        self.earlier: dict[int, Tensor] = {}  # summed already
        for index, parameter in enumerate(self.parameters if sets_aside else ()):
            if parameter is not None and (gradient := parameter.grad) is not None:
                self.earlier[index], parameter.grad = gradient, None
        ok(c.gradients_begin(len(self.parameters), in_backward))
        c.gradients_scale(self.before, self.after)

    def offer(self, index: int, stream: int) -> None:
        parameter = self.parameters[index]
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse or gradient.requires_grad or index in self.offered:
            return
        if stream != stream_of(gradient):  # autograd orders its streams only when it ends
            return
        parameter.grad = None
        gradient = self.offered[index] = make_summable(gradient, parameter, self.before)
        if gradient.is_cuda:
            self.on_gpu = parameter
            use_gpu(gradient)
        ok(c.gradients_offer(index, gradient.data_ptr(), gradient.numel(), type_of(gradient)))

    def arrive(self, index: int) -> None:
        # Autograd's temporaries still refer to the newest gradient, so each goes when the next arrives.
        if self.waiting:
            self.offer(*self.waiting.pop())
        if index < len(self.parameters):
            self.waiting.append((index, stream_of(self.parameters[index])))

    def collect(self, table: array.array[int]) -> tuple[dict[int, Tensor], bool]:
        """Describes the gradients that were not offered. Also returns whether an offered one has got more."""
        found, late, early_bytes = {}, False, c.policy.early_bytes
        small_bytes = c.policy.large_bytes if self.before == 1 else 0
        for index, parameter in enumerate(self.parameters):
            if parameter is None or (gradient := parameter.grad) is None:
                continue
            if index in self.offered:
                late = True
                continue
            at = index * FIELDS
            if gradient.is_sparse:
                found[index], table[at + 2] = gradient, SPARSE
                continue
            size, on_gpu = gradient.nbytes, gradient.is_cuda
            if size >= early_bytes:
                hook(index, parameter)
            # This loop shows in the step of a deep net, so the common case makes no call of ours.
            usual = gradient.is_contiguous() and parameter.is_contiguous() and not gradient.requires_grad
            if not usual or ((on_gpu or size >= small_bytes) and users_of(gradient) > ONE_USER):
                gradient = make_summable(gradient, parameter, self.before)
                self.replaced = True
            elif self.before != 1 and not on_gpu:
                gradient.mul_(self.before)
            if on_gpu:
                self.on_gpu = parameter
            found[index] = gradient
            table[at], table[at + 1], table[at + 2] = (
                gradient.data_ptr(),
                gradient.numel(),
                TYPES[gradient.dtype] + ON_GPU * on_gpu,
            )
        return found, late

    def supply(self, table: array.array[int], found: dict[int, Tensor]) -> list[int]:
        """Makes what only other ranks have. Returns the parameters whose gradients are sparse everywhere."""
        sparse = []
        for index, parameter in enumerate(self.parameters):
            at = index * FIELDS
            if table[at + 2] == SPARSE:
                sparse.append(index)
            elif table[at + 1] and not table[at]:
                if (
                    parameter is None
                    or parameter.numel() != table[at + 1]
                    or type_of(parameter) != table[at + 2]
                ):
                    refuse(
                        "another rank has a gradient for a parameter that this one lacks, or has in "
                        "another shape"
                    )
                zeros = torch.zeros_like(parameter)
                if index in found:  # a sparse one, where another rank's is dense
                    zeros.add_(found[index], alpha=1 if zeros.is_cuda else self.before)
                if zeros.is_cuda:
                    self.on_gpu = parameter
                found[index] = zeros
                table[at] = zeros.data_ptr()
        return sparse

    def settle(self, index: int, total: Tensor, late: Tensor | None) -> None:
        parameter = self.parameters[index]
        if self.after != 1 and (total.is_sparse or not total.is_cuda):
            total.mul_(self.after)
        own = None if index in self.offered else parameter.grad
        if (
            own is not None and own.requires_grad
        ):  # create_graph: the value of all, and this rank's derivative
            total = total + (own - own.detach()) * self.stretch
        earlier = self.earlier.pop(index, None)
        if earlier is not None:
            in_place = not (earlier.requires_grad or total.requires_grad) and (
                total.is_sparse or not earlier.is_sparse
            )
            total = earlier.add_(total) if in_place else total + earlier
        if late is not None or self.more:
            self.earlier[index], parameter.grad = total, late
        elif own is not total:
            parameter.grad = total

    def finish(self) -> None:
        self.arrive(len(self.parameters))
        while True:
            table = array.array("q", bytes(8 * FIELDS * len(self.parameters)))
            address = table.buffer_info()[0]
            found, late = self.collect(table)
            wanting = ok(c.gradients_agree(address, late))
            sparse = self.supply(table, found) if wanting else []
            if self.on_gpu is not None:
                use_gpu(self.on_gpu)
            self.more = ok(c.gradients_finish(address))
            for index in sparse:
                found[index] = add_up_sparse(found.get(index), self.parameters[index], self.before)
            in_place = not (self.replaced or wanting or self.earlier or self.more or self.after != 1)
            for index, total in () if in_place else found.items():
                self.settle(index, total, None)
            for index, total in self.offered.items():
                self.settle(index, total, self.parameters[index].grad)
            self.summed += [*found, *self.offered]
            if not self.more:
                break
            self.offered = {}
            ok(c.gradients_begin(len(self.parameters), False))
        self.restore()

    def restore(self) -> None:
        for index, earlier in self.earlier.items():
            self.parameters[index].grad = earlier


current: list[Exchange] = []
_hooked: set[int] = set()
register_hook = Tensor.register_post_accumulate_grad_hook  # the program's own are deferred


def is_awaited(leaf: Tensor) -> bool:
    """Whether the pass that is running will sum its gradient."""
    return job.is_reducing and parameters.is_adopted(leaf)


def on_gradient(index: int, parameter: Tensor) -> None:
    if current:
        current[0].arrive(index)


def hook(index: int, parameter: Tensor) -> None:
    if index not in _hooked and parameter.requires_grad and parameter.is_leaf:
        _hooked.add(index)
        register_hook(parameter, functools.partial(on_gradient, index))
