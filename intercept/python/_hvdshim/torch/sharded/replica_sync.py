"""Keeps the ranks' replicated values equal, so that all ranks take the same branches in the program."""

from __future__ import annotations

import functools
import platform
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin

from _hvdshim import call_sites, clock, rank_lifecycle, threads
from _hvdshim.native import all_agree, c, ok
from _hvdshim.patching import replace
from _hvdshim.randomness import streams
from _hvdshim.step_state import job
from _hvdshim.torch import buffers, cuda_setup, tensors
from _hvdshim.torch.sharded import operand_check
from _hvdshim.torch.sharded.context import now
from _hvdshim.torch.sharded.tensor import Sharded, mirror

READS = "item tolist numpy __array__ __bool__ __int__ __float__ __complex__ __index__"
COMPARISONS = "equal allclose is_nonzero"  # these are functions of `torch` too
# Bytes. `numpy()` is free in one process, and a script may call it on its whole data set for each sample.
MOST_COMPARED = 1 << 20

has_met = False
rounds_apart = False  # the same work may give other bits on another rank
_set_num_threads = torch.set_num_threads


def agree_on_threads() -> bool:
    """Gives all ranks the lowest thread count, since rounding depends on it. True if the counts differed."""
    counts = tensors.gather(torch.tensor([torch.get_num_threads()], device="cpu")).tolist()
    if min(counts) != torch.get_num_threads():
        _set_num_threads(min(counts))
    return bool(min(counts) != max(counts))


def digest_machine() -> int:
    """Digests what decides rounding. Math libraries choose their kernels by the processor."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    model = [line for line in lines if line.startswith(("model name", "flags", "CPU part"))]
    kernels = torch.backends.cpu.get_cpu_capability()
    text = repr((model, platform.machine(), torch.__version__, kernels)).encode()
    return int(c.digest(0, text, len(text)))


def meet() -> None:
    global has_met
    if has_met:
        return
    has_met = True
    rank_lifecycle.join_sharded()
    if agree_on_threads() | (not all_agree(digest_machine())):
        expect_other_rounding()


def has_met_for_the_clock(is_own_code: bool) -> bool:
    """Joins at the program's first reading of the clock, which it may compare with a later time."""
    if is_own_code and not job.fitting:
        meet()
    return has_met


def take_over() -> bool:
    """Lets another thread take over before it builds a graph, since that graph's gradients will be parts."""
    return torch.is_grad_enabled() and threads.take_over(lambda: now.in_module)


def may_shard() -> bool:
    """After a signal the ranks are at different points, so each evaluates alone."""
    return not c.shards_are_interrupted() or torch.is_grad_enabled()


def share_a_stream() -> bool:
    """Checks that the ranks share a random stream, or else any number drawn may differ. `fit` is exempt:
    Keras's threads may be drawing for the next batches, and all ranks take rank 0's batches anyway."""
    c.site_enter(call_sites.site())
    if not job.fitting and not all_agree(streams.digest()):
        threads.run_whole("the ranks' random generators differ; seed them with a fixed number, or not at all")
    return not job.is_whole


def note_batch(size: int, own: int) -> None:
    now.has_batch = True
    c.shards_note_batch(size, own, 0)


def accept_input(given: list[Tensor], rows: int, own: int) -> bool:
    """Whether these replicated tensors may be sharded as a batch. If they differ between the ranks, rank 0's
    cannot replace them, because the labels that go with them are not known."""
    if not (rounds_apart or job.in_backward or c.shards_are_interrupted()):
        c.site_enter(call_sites.site())
        if not all_agree(tensors.digest((each for each in given if each.is_cpu), tensors.SAMPLE_BYTES)):
            threads.run_whole(f"the ranks give the model different inputs at {call_sites.line()}")
            return False
    if not now.has_batch:
        note_batch(rows, own)
    return True


def share(tensor: Any) -> None:
    """Overwrites a replicated tensor with rank 0's, if all ranks read it here and have different values."""
    if type(tensor) is Sharded and (tensor.mirrored or tensor.whole is not None):
        tensor = mirror(tensor)
    if not tensors.is_plain(tensor) or not tensor.numel():
        return
    with job.set_for_now(nested=True):
        digest = tensors.digest([tensor], MOST_COMPARED if tensor.is_cpu else None)
        if ok(c.readings_differ(digest, tensor.nbytes, call_sites.site())):
            # Broadcast only one element of an expanded dimension, since all share their memory.
            lengths = [length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride())]
            with torch.inference_mode(tensor.is_inference()):
                tensors.broadcast(tensor.data.as_strided(lengths, tensor.stride()))


def read(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_shared = job.is_here() and not (job.nested or job.in_backward or job.in_step)
    # As with the clock, only the program's own code makes the ranks join.
    if is_shared and (has_met or not clock.is_installed(call_sites.line())):
        for value in (*args, *kwargs.values()):
            share(value)
    return original(*args, **kwargs)


@functools.lru_cache(None)
def share_readings() -> None:
    """From now on, Python gets rank 0's values when it reads a tensor. The ranks need not start at once."""
    for name in f"{READS} {COMPARISONS}".split():
        setattr(Tensor, name, Read(getattr(Tensor, name)))
    for name in COMPARISONS.split():
        replace(torch, name, read)
        _register_builtin(getattr(torch, name), f"aten::{name}")  # for TorchScript


def expect_other_rounding() -> None:
    """All ranks call this at the same point."""
    global rounds_apart
    rounds_apart = True
    operand_check.floor = operand_check.FLOOR_IF_ROUNDING_APART
    share_readings()


class Read:
    """Replaces a method such as `item` on instances only. Subclasses look up the class's in tables."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __get__(self, tensor: Tensor | None, owner: Any = None) -> Any:
        if tensor is None:
            return self.original
        if sys._getframe(1).f_code.co_filename.startswith(call_sites.OWN_FILES):
            return self.original.__get__(tensor, owner)
        return functools.partial(read, self.original, tensor)


def settle_buffers() -> None:
    """Keeps the ranks' buffers equal after a backward pass."""
    if cuda_setup.in_use:
        expect_other_rounding()  # a GPU's kernels may add in any order
    if not c.policy.sync_norm:
        buffers.average(1 / c.policy.size)
    elif rounds_apart:
        buffers.average(float(c.policy.rank == 0))


def set_num_threads(original: Any, count: int) -> None:
    original(count)
    if has_met and job.is_here() and not job.nested:
        agree_on_threads()


def install() -> None:
    clock.have_met = has_met_for_the_clock
    torch.cuda._lazy_call(share_readings)  # when the program first uses a GPU
    replace(torch, "set_num_threads", set_num_threads)
