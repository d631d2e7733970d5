"""Attaches to PyTorch once the program has imported it."""

from __future__ import annotations

from typing import Any

import torch

from _hvdshim import backward, imports, loader, losses, model, norm, optimizer, randomness, rank
from _hvdshim.native import SLICE, c, refuse_distributed
from _hvdshim.state import job, originals, replace
from _hvdshim.torch import install as install_sharded_batches
from _hvdshim.torch import loader as sharded_loader


def refuse_process_group(*args: Any, **kwargs: Any) -> None:
    refuse_distributed("starts torch.distributed (DDP, FSDP or the like)")


def compile_with_breaks(original: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("fullgraph", None)  # losses and batch norm must be able to leave the graph
    return original(*args, **kwargs)


def script_original(original: Any, function: Any, *args: Any) -> Any:
    return original(originals.get(id(function), function), *args)


def install_plain_batches() -> None:
    for part in (loader, model, backward, losses, norm):
        part.install()
    replace(torch, "compile", compile_with_breaks)


def install() -> None:
    is_rank = rank.claim(f"PyTorch {torch.__version__}")
    randomness.seed_torch(torch)
    loader.install_in_workers()
    sharded_loader.install_in_workers()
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
    job.shards = c.policy.partition == SLICE and not c.policy.adasum
    (install_sharded_batches if job.shards else install_plain_batches)()
    backward.flush_before_reading()
    imports.after("torch.jit._recursive", lambda module: replace(module, "try_compile_fn", script_original))
    rank.weight_digests.append(backward.digest_weights)
