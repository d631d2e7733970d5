"""Libraries that count over several batches before they train on any."""

from __future__ import annotations

from typing import Any

import torch

from _hvdshim import imports, tensors, total
from _hvdshim.batches import recognise
from _hvdshim.native import SLICED
from _hvdshim.state import job, replace


def is_sliced(data: Any) -> bool:
    batch = recognise(tensors.tensors_in(data))
    return batch is not None and batch.division == SLICED


def get_batch_samples(
    original: Any, trainer: Any, iterator: Any, number: int, *args: Any, **kwargs: Any
) -> Any:
    """Hugging Face's Trainer divides by the tokens of all batches of a step, and some may be whole."""
    batches, count = original(trainer, iterator, number, *args, **kwargs)
    if count is None or not job.is_here():
        return batches, count
    count = torch.as_tensor(count)
    sliced = list(filter(is_sliced, batches))
    if sliced:
        own = torch.as_tensor(original(trainer, iter(sliced), len(sliced), *args, **kwargs)[1]).double()
        count = (count - own + tensors.add_up(own)).to(count.dtype)
    total.whole_counts[id(count)] = count
    return batches, count


def adapt_hugging_face(module: Any) -> None:
    if hasattr(module.Trainer, "get_batch_samples"):
        replace(module.Trainer, "get_batch_samples", get_batch_samples)


def install() -> None:
    imports.after("transformers.trainer", adapt_hugging_face)
