"""Keeps the ranks' replicated values equal, so that they take the same way through the program."""

from __future__ import annotations

import functools
import platform
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from _hvdshim import buffers, clock, gpus, sites, tensors
from _hvdshim.native import SLICE, c, ok, refuse
from _hvdshim.state import job, replace
from _hvdshim.torch.context import now

READS = "item tolist numpy __array__ __bool__ __int__ __float__ __complex__ __index__"
INPUTS_COMPARED = 3  # from the start

has_met = False
rounds_apart = False  # the same work may give other bits on another rank
_set_num_threads = torch.set_num_threads


def equalise_threads() -> bool:
    """Sums round by the number of threads. The rank with the fewest would set the pace anyway."""
    counts = tensors.gather(torch.tensor([torch.get_num_threads()], device="cpu")).tolist()
    if min(counts) != torch.get_num_threads():
        _set_num_threads(min(counts))
    return bool(min(counts) != max(counts))


def digest_machine() -> int:
    """Math libraries choose their kernels by the processor."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    model = [line for line in lines if line.startswith(("model name", "flags", "CPU part"))]
    text = repr(
        (model, platform.machine(), torch.__version__, torch.backends.cpu.get_cpu_capability())
    ).encode()
    return int(c.digest(0, text, len(text)))


def meet() -> None:
    global has_met
    if has_met:
        return
    has_met = True
    ok(c.replica_join())
    if c.policy.partition != SLICE or c.policy.adasum:
        refuse(
            "the ranks' settings differ in partition in [data], or in op in [optimizer]; give all the same"
        )
    if equalise_threads() | (not ok(c.replica_agree(digest_machine()))):
        expect_other_rounding()


def has_met_for_the_clock(is_own_code: bool) -> bool:
    """A program may compare a later time with one from before its first batch."""
    if is_own_code and not job.fitting:
        meet()
    return has_met


def may_shard() -> bool:
    """After a signal the ranks are at different points, and each evaluates alone."""
    return not c.shards_are_interrupted() or torch.is_grad_enabled()


def note_batch(size: int, own: int, digest: int) -> None:
    now.has_batch = True
    c.shards_note_batch(size, own, digest)


def note_input(given: Any, rows: int, own: int) -> None:
    """A replicated batch has been sharded."""
    if not now.has_batch:
        note_batch(rows, own, 0)
    if (
        job.passes < INPUTS_COMPARED
        and not job.sample_digest
        and type(given[0]) is Tensor
        and given[0].is_cpu
    ):
        job.sample_digest = tensors.digest(given[:1], tensors.SAMPLE_BYTES)


def read(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_shared = job.is_here() and not (job.nested or job.in_backward or job.in_step)
    if is_shared and tensors.is_plain(tensor) and tensor.numel():
        with job.set_for_now(nested=True):
            if ok(c.readings_differ(tensors.digest([tensor]), tensor.nbytes, sites.site())):
                # Of a dimension that is expanded, one element has all the memory.
                lengths = [length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride())]
                tensors.broadcast(tensor.data.as_strided(lengths, tensor.stride()))
    return original(tensor, *args, **kwargs)


def expect_other_rounding() -> None:
    """From now on, what Python reads from a tensor is rank 0's."""
    global rounds_apart
    if rounds_apart:
        return
    rounds_apart = True
    for name in READS.split():
        setattr(Tensor, name, Read(getattr(Tensor, name)))


class Read:
    """`Tensor.item` stays what it was: subclasses look it up in their tables for __torch_function__."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __get__(self, tensor: Tensor | None, owner: Any = None) -> Any:
        if tensor is None:
            return self.original
        is_ours = sys._getframe(1).f_code.co_filename.startswith(sites.OWN_FILES)
        return (
            self.original.__get__(tensor, owner)
            if is_ours
            else functools.partial(read, self.original, tensor)
        )


def settle_buffers() -> None:
    """After a backward pass."""
    if gpus.in_use:
        expect_other_rounding()  # its kernels may add in any order
    if not c.policy.sync_norm:
        buffers.average(1 / c.policy.size)
    elif rounds_apart:
        buffers.average(float(c.policy.rank == 0))


def set_num_threads(original: Any, count: int) -> None:
    original(count)
    if has_met and job.is_here() and not job.nested:
        equalise_threads()


def install() -> None:
    clock.have_met = has_met_for_the_clock
    replace(torch, "set_num_threads", set_num_threads)
