"""Attaches to PyTorch once the program has imported it, and parts from the other ranks at exit."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any

import torch

from _hvdshim import backward, imports, loader, losses, model, norm, optimizer, randomness, trainers
from _hvdshim.native import SLICE, c, ok, refuse
from _hvdshim.state import job, originals, replace


def refuse_process_group(*args: Any, **kwargs: Any) -> None:
    refuse(
        "the program starts torch.distributed (DDP, FSDP or the like), so it synchronises itself; run it "
        "with mode = accelerate in [job], under its own launcher"
    )


def compile_with_breaks(original: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("fullgraph", None)  # losses and batch norm must be able to leave the graph
    return original(*args, **kwargs)


def script_original(original: Any, function: Any, *args: Any) -> Any:
    return original(originals.get(id(function), function), *args)


def leave() -> None:
    if not job.thread:
        return
    error = getattr(sys, "last_value", None)
    if error is not None:
        if (
            isinstance(error, Exception)
            and job.divided
            and not job.divided_passes
            and c.policy.partition == SLICE
        ):
            c.replica_warn(
                b"that was in the first step on a slice of the batch. If the program takes the batch's "
                b"size from a constant, or carries a state over from a whole batch, set partition = "
                b"alternate in [data]"
            )
        c.replica_refuse(None)
    job.thread = None
    ok(c.session_resign(backward.digest_weights()))


def install(is_rank: bool) -> None:
    randomness.seed_torch(torch)
    loader.install()
    optimizer.install()
    if torch.distributed.is_available():
        for owner in (
            torch.distributed,
            torch.distributed.distributed_c10d,
            getattr(torch.distributed, "device_mesh", None),
        ):
            if hasattr(owner, "init_process_group"):
                replace(owner, "init_process_group", refuse_process_group)
    if not is_rank:
        return
    job.thread = threading.main_thread().ident
    os.register_at_fork(after_in_child=lambda: setattr(job, "thread", None))
    for part in (model, backward, losses, norm, trainers):
        part.install()
    replace(torch, "compile", compile_with_breaks)
    imports.after("torch.jit._recursive", lambda module: replace(module, "try_compile_fn", script_original))
    atexit.register(leave)
