"""Notes the numbers and replicated tensors that rules combine with a rank's rows. They must be equal on all
ranks, which the next consistency check tests (shim/distribute/replicated_operand_check.c)."""

from __future__ import annotations

import functools
import math
import numbers
import zlib
from typing import Any

import torch
from torch import Tensor

from _hvdshim import call_sites
from _hvdshim.native import DUE_WEIGHTS, c
from _hvdshim.step_state import job
from _hvdshim.torch import cuda_setup, parameters, tensors
from _hvdshim.torch.sharded.context import now, unrecorded
from _hvdshim.torch.tensors import is_wrapped

# The digest is a polynomial in this number, so that a replay can add all its operations at once.
BASE = 0x9E3779B97F4A7C15
MOST_KNOWN = 4096
SAMPLE = 4096  # elements read of a tensor that is computed from weights, or is larger than the batch
AS_IT_IS = {dtype: tensors.TYPES[dtype] for dtype in (torch.float32, torch.float64, torch.int64, torch.uint8)}
AS_IT_IS[torch.bool] = AS_IT_IS[torch.uint8]

# What rounding may change, as a fraction of a tensor's norm. `floor` allows for cancellation near zero.
TOLERANCES = {torch.float64: 1e-10, torch.complex128: 1e-10, torch.float32: 1e-4, torch.complex64: 1e-4}
OF_HALVES, FLOOR_IF_ROUNDING_APART = 2e-2, 1e-2
ON_GPUS = {**TOLERANCES, torch.float32: 5e-3}  # some of cuDNN's algorithms keep only TF32's 10 bits

floor = 1e-30  # the least magnitude that an element counts as
_known: set[int] = set()  # the digests of operations whose line has been noted


@functools.lru_cache(None)
def digest_name(function: Any) -> int:
    return zlib.crc32(function.__name__.encode())


def digest_number(value: Any) -> int:
    """Avoids `hash`, which gives None and NaN a different value in each process."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Complex):  # its last digits may depend on the processor
        return zlib.crc32(b"%.9e %.9e" % (value.real, value.imag))
    if isinstance(value, str):
        return zlib.crc32(value.encode())
    return int(value.initial_seed()) if isinstance(value, torch.Generator) else 0


digest_common = functools.lru_cache(1024)(digest_number)


def read_by(function: Any, args: Any, kwargs: Any, replicated: list[Tensor]) -> list[Tensor]:
    """Drops the operands that may differ: those whose values reach no row, and unsynchronised statistics."""
    if function is Tensor.to or function is torch.nn.functional.batch_norm:
        return [each for each in replicated if each is args[0]]
    return [each for each in replicated if each is not args[0]] if kwargs.get("beta") == 0 else replicated


def allowance(dtype: torch.dtype) -> tuple[float, float]:
    """The tolerance and the floor. A tensor on the CPU may have been computed on a GPU."""
    if cuda_setup.in_use:
        return ON_GPUS.get(dtype, OF_HALVES), FLOOR_IF_ROUNDING_APART
    return TOLERANCES.get(dtype, OF_HALVES), floor


def read(tensor: Tensor, most: int, site: int) -> None:
    """Adds a tensor to the check. Reading from a GPU waits, so that happens only when weights are due."""
    kind, (tolerance, least) = AS_IT_IS.get(tensor.dtype), allowance(tensor.dtype)
    is_simple = kind is not None and type(tensor) is Tensor and tensor.is_cpu and not tensor.is_nested
    if is_simple and tensor.layout is torch.strided and tensor.is_contiguous() and not is_wrapped(tensor):
        c.operands_note_array(tensor.data_ptr(), tensor.numel(), kind, most, tolerance, least, site)
        return
    if tensor.is_sparse:
        read(tensor._values(), most, site)
    is_readable = tensors.is_plain(tensor) and not tensor.is_quantized
    if not is_readable or (tensor.is_cuda and not c.step_due() & DUE_WEIGHTS):
        return
    part = tensor.detach()
    part = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
    for dim in range(part.dim()):
        if not part.stride(dim):
            part = part.narrow(dim, 0, min(1, part.shape[dim]))
    for dim in range(part.dim()):
        if part.numel() > most:
            part = part[(*[slice(None)] * dim, slice(None, None, -(-part.numel() // most)))]
    is_half = part.is_floating_point() and part.dtype not in AS_IT_IS
    dtype = part.dtype if part.dtype in AS_IT_IS else torch.float32 if is_half else torch.int64
    part = part.to("cpu", dtype).contiguous()
    c.operands_note_array(part.data_ptr(), part.numel(), AS_IT_IS[dtype], most, tolerance, least, site)


@unrecorded
def note_tensor(tensor: Tensor, most: int = SAMPLE) -> None:
    """Notes a replicated operand. Weights are skipped, because their own digest is compared."""
    if parameters.is_registered(tensor) or not job.is_here() or now.alone:
        return
    most, site = SAMPLE if tensor.requires_grad else max(most, SAMPLE), call_sites.site()
    read(tensor, most, site)
    if now.recorder is not None:
        now.recorder.reads.append((now.recorder.slot_of(tensor), most, site))


def note_losses(outputs: list[Any]) -> None:
    """Notes the losses, to catch any scaling since the last collective. A CPU scalar needs no C call."""
    for loss in outputs:
        if type(loss) is Tensor and loss.is_cpu and not loss.dim() and loss.is_floating_point():
            tolerance, least = allowance(loss.dtype)
            size = math.asinh(loss.item() / least)
            c.operands.sketch += size / tolerance if math.isfinite(size) else 0
            c.operands.sketches += 1
        elif isinstance(loss, Tensor):
            note_tensor(loss)


def note_pending() -> None:
    """Notes the running rule's operands, once the rule has succeeded or is about to communicate."""
    digest, found, most = now.pending
    now.pending = None
    c.operands.digest = c.operands.digest * BASE + digest
    if now.recorder is not None:
        now.recorder.digests.append(digest)
    if digest not in _known:  # finding the line takes as long as all the rest
        if len(_known) == MOST_KNOWN:
            _known.clear()
        _known.add(digest)
        c.operands_note(call_sites.site())
    for tensor in found:
        note_tensor(tensor, most)


def combine(digests: list[int]) -> tuple[int, int]:
    """The factor and the term that advance the digest as all these operations would, for a replay."""
    term = functools.reduce(lambda total, digest: (total * BASE + digest) % 2**64, digests, 0)
    return pow(BASE, len(digests), 2**64), term
