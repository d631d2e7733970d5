"""Attaches to PyTorch once the program has imported it."""

from __future__ import annotations

from typing import Any

import torch

from _hvdshim import backward, imports, loader, losses, model, norm, optimizer, randomness, rank, trainers
from _hvdshim.native import refuse_distributed
from _hvdshim.state import originals, replace


def refuse_process_group(*args: Any, **kwargs: Any) -> None:
    refuse_distributed("starts torch.distributed (DDP, FSDP or the like)")


def compile_with_breaks(original: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("fullgraph", None)  # losses and batch norm must be able to leave the graph
    return original(*args, **kwargs)


def script_original(original: Any, function: Any, *args: Any) -> Any:
    return original(originals.get(id(function), function), *args)


def install() -> None:
    is_rank = rank.claim(f"PyTorch {torch.__version__}")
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
    for part in (model, backward, losses, norm, trainers):
        part.install()
    replace(torch, "compile", compile_with_breaks)
    imports.after("torch.jit._recursive", lambda module: replace(module, "try_compile_fn", script_original))
    rank.weight_digests.append(backward.digest_weights)
