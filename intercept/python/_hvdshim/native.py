"""The library's side. shim/replica/replica.h says what each function and field means."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import os
from ctypes import c_char_p, c_double, c_int, c_int64, c_uint64, c_void_p
from typing import Any, NoReturn

WHOLE, SLICED, ALTERNATED = range(3)
SLICE, ALTERNATE, RESEED, OFF = range(4)
BY_AUTO, BY_INDICES, BY_BATCH = range(3)
REDUCES, OPENS, ADDS, CLOSES, LOCAL = range(5)
DUE_SURVEY, DUE_WEIGHTS = 1, 2
ON_GPU = 64
PATH_MAX = 4096

_TYPES: dict[str, Any] = {
    "i": c_int64,
    "u": c_uint64,
    "d": c_double,
    "p": c_void_p,
    "s": c_char_p,
    "n": c_int,
    "-": None,
}


def _fields(**kinds: str) -> list[tuple[str, Any]]:
    return [(name, _TYPES[kind]) for name, kind in kinds.items()]


class Array(ctypes.Structure):
    _fields_ = _fields(data="p", count="i", type="i")


FIELDS = len(Array._fields_)  # for tables of them, which are filled as plain numbers


class Policy(ctypes.Structure):
    _fields_ = [
        *_fields(rank="i", size="i", partition="i", slice_by="i", batch_dim="i"),
        *_fields(
            sync_norm="i",
            adasum="i",
            sums_losses="i",
            sums_ranks="i",
            defers_sums="i",
            large_bytes="i",
            early_bytes="i",
            share="d",
        ),
    ]


class Batch(ctypes.Structure):
    _fields_ = _fields(division="i", size="i", first="i", count="i")


class Input(ctypes.Structure):
    _fields_ = _fields(training="i", rows="i", columns="i", is_float="i", digest="u")


class Pass(ctypes.Structure):
    _fields_ = [
        *_fields(
            site="u", model_digest="u", weights_digest="u", sample_digest="u", from_scalar="i", loss="d"
        ),
        *_fields(role="i", divided="i", root="d", before_sum="d", after_sum="d", carry="d", share="d"),
    ]


class Loss(ctypes.Structure):
    _fields_ = [
        *_fields(has_gradient="i", digest="u", value="d", terms="d"),
        *_fields(factor="d", root="d"),
    ]


# The result, and then the arguments. Structures go by `ref`.
_SIGNATURES = {
    "adasum": "n p",
    "check_step": "n ii",
    "check_trained": "n i",
    "digest": "u upu",
    "digest_sample": "u upuu",
    "draft_begin": "n sp",
    "draft_end": "n ssnn",
    "feed_continues": "n iii",
    "feed_deliver": "n iipu",
    "feed_obstacle": "- s",
    "feed_open": "i ",
    "feed_pause": "- ii",
    "feed_plan": "n iiip",
    "gradients_agree": "i pi",
    "gradients_begin": "n ii",
    "gradients_finish": "n p",
    "gradients_name": "- isi",
    "gradients_offer": "n ipii",
    "gradients_scale": "- dd",
    "hint_at_distribute": "- ",
    "input_is_unshared": "n ",
    "input_refuse": "n ",
    "interrupts_shelter": "- ",
    "is_elastic": "n ",
    "is_slice_size": "n i",
    "loadable": "s sp",
    "loss_combine": "n p",
    "loss_weigh": "n p",
    "norm_moments": "d ppi",
    "norm_weigh": "i p",
    "pause_enlist": "- ",
    "pause_hold": "- ",
    "pause_is_due": "n ",
    "pause_is_wanted": "n ",
    "pause_note_checkpoint": "- ",
    "pause_program": "n ",
    "pause_refuse": "- ",
    "readings_clock": "n pi",
    "readings_differ": "n uii",
    "recorder_add": "- sip",
    "recorder_begin": "- ",
    "recorder_end": "n ",
    "recorder_is_on": "n ",
    "refuse_distributed": "n s",
    "refuse_second_order": "n ",
    "replica_agree": "n u",
    "replica_broadcast": "n pi",
    "replica_join": "n ",
    "replica_mean": "n pd",
    "replica_note": "- s",
    "replica_refuse": "n s",
    "replica_seed": "u u",
    "replica_span": "i ip",
    "replica_sum": "n p",
    "replica_use_gpu": "n ip",
    "replica_warn": "- s",
    "session_claim": "n s",
    "session_resign": "n u",
    "shards_allgather": "n ppiii",
    "shards_allreduce": "n pi",
    "shards_are_interrupted": "n ",
    "shards_first_row": "i ii",
    "shards_note_batch": "- iiu",
    "shards_note_work": "- ii",
    "shards_ranks": "i ",
    "shards_reduce_scatter": "n ppiii",
    "shards_seed": "d ",
    "site_enter": "- i",
    "site_open": "i s",
    "snapshot_interval": "d ",
    "step_backward": "n p",
    "step_backward_end": "n p",
    "step_backward_sharded": "n pi",
    "step_derive": "n p",
    "step_due": "n ",
    "step_flush": "n p",
    "step_forward": "n pp",
    "step_is_unsure": "n ",
    "step_looks_sliced": "n p",
    "step_optimizer": "d ui",
    "type_named": "n s",
    "why_not_mpi": "s ",
    "why_too_old": "s ss",
}


class Library:
    policy: Policy

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


c = Library()
ref = ctypes.byref


def connect(address: int) -> None:
    lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p)(address)
    c.policy = Policy.from_address(lookup(b"policy"))
    for name, signature in _SIGNATURES.items():
        prototype = ctypes.CFUNCTYPE(*(_TYPES[kind] for kind in signature.replace(" ", "")))
        setattr(c, name, prototype(lookup(name.encode())))


def stop() -> NoReturn:
    """Saves what is buffered, and exits. The program could catch an exception, and train on."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with contextlib.suppress(Exception):
                candidate.flush()
    c.pause_hold()
    os._exit(1)


def ok(result: int) -> int:
    if result < 0:
        stop()
    return result


def refuse(why: str) -> NoReturn:
    c.replica_refuse(why.encode(errors="replace"))
    stop()


def refuse_distributed(deed: str) -> NoReturn:
    c.refuse_distributed(deed.encode())
    stop()


def refuse_second_order() -> NoReturn:
    c.refuse_second_order()
    stop()


def why_too_old(package: str, version: str) -> str | None:
    why = c.why_too_old(package.encode(), version.encode())
    return f"{why.decode()}, and this is {version}" if why else None


def name_gradients(first: int, names: list[str]) -> None:
    text = "\0".join(name.replace("\0", "?") for name in names)
    c.gradients_name(first, text.encode(errors="replace"), len(names))
