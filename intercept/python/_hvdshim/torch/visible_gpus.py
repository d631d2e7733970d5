"""Lets a PyTorch program name any GPU, while it counts only one.

The driver sees all the job's GPUs, rotated by the rank. So `cuda:1` is a real device however it is spelled,
and another one on each rank. A count of 1 keeps Lightning, Transformers and the like from using several.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from types import FrameType
from typing import Any

import torch

from _hvdshim import import_hooks
from _hvdshim.native import c
from _hvdshim.patching import replace, replace_all

# These count on behalf of the program: DataParallel's default, and calls that torch.compile evaluates.
FOR_THE_PROGRAM = ("torch._utils", "torch._dynamo.variables")


def is_pytorch(frame: FrameType) -> bool:
    """PyTorch itself needs the true count, to check a device's number and to seed or save each generator."""
    name = str(frame.f_globals.get("__name__"))
    if name == "torch.accelerator" and frame.f_back:
        return is_pytorch(frame.f_back)
    return name.startswith("torch.") and not name.startswith(FOR_THE_PROGRAM)


def count_one() -> None:
    original = torch.cuda.device_count

    @functools.wraps(original)
    def device_count() -> int:
        return int(original() if is_pytorch(sys._getframe(1)) else min(original(), 1))

    if hasattr(original, "cache_clear"):
        vars(device_count).update(cache_clear=original.cache_clear)
    torch.cuda.device_count = device_count


def list_for_nvml(original: Any) -> list[Any]:
    """PyTorch would take the list from os.environ, which holds what the program wrote."""
    names = c.gpus_visible().decode().split(",")
    if names[0].startswith(("GPU-", "MIG-")):
        return list(itertools.takewhile(lambda name: name[:4] == names[0][:4], names))
    return [int(name) for name in itertools.takewhile(str.isdigit, names)]


def without_other_gpus(original: Any) -> list[bytes]:
    return [name for name in original() if b":GPU:" not in name or name.endswith(b":0")]


def limit_jax(jax: Any) -> None:
    with contextlib.suppress(AttributeError):
        jax.config.update("jax_cuda_visible_devices", "0")


def install() -> None:
    if not c.gpus_show_all():
        return
    count_one()
    replace_all(torch.cuda, "_parse_visible_devices", list_for_nvml)
    # Either would take memory on every GPU that it sees.
    import_hooks.after("jax", limit_jax)
    import_hooks.after(
        "tensorflow.python.pywrap_tfe",
        lambda module: replace(module, "TF_ListPhysicalDevices", without_other_gpus),
    )
