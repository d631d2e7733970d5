"""Keras's losses with plain batches. Each returns its value over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops
from keras.src.losses import loss as base

from _hvdshim.keras import collectives
from _hvdshim.keras.collectives import bridge, is_divided
from _hvdshim.patching import replace


def reduce_values(
    original: Any,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: Any = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    own = original(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
    if not is_divided() or len(own.shape) or not len(getattr(values, "shape", ())):
        return own
    if reduction == "sum":
        terms = 1
    elif reduction == "mean_with_sample_weight" and (sample_weight is not None or mask is not None):
        terms = ops.sum(base.apply_mask(sample_weight, mask, dtype=own.dtype, reduction="sum"))
    else:
        terms = ops.size(values) if mask is None else collectives.count_of(mask)
    return bridge.combine_loss(own, terms)


def add_extra_loss(original: Any, model: Any, loss: Any) -> Any:
    """Combines the losses that layers give to `add_loss`, which Keras sums over the batch."""
    own = original(model, loss)
    if not len(loss.shape) or not is_divided():
        return own
    return bridge.combine_loss(own, 1)


def install() -> None:
    replace(base, "reduce_weighted_values", reduce_values)
    replace(keras.Model, "_aggregate_additional_loss", add_extra_loss)
