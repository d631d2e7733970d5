"""keras.losses.Loss with plain batches: each gives the value for the batches of all ranks."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops
from keras.src.losses import loss as base

from _hvdshim import keras_ranks
from _hvdshim.keras_ranks import bridge, is_divided, rows_of
from _hvdshim.state import replace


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
        terms = ops.size(values) if mask is None else keras_ranks.count_of(mask)
    return bridge.combine_loss(own, terms, rows_of(values))


def add_extra_loss(original: Any, model: Any, loss: Any) -> Any:
    """Keras adds up what a layer has given to `add_loss`."""
    own = original(model, loss)
    if not len(loss.shape) or not is_divided():
        return own
    return bridge.combine_loss(own, 1, rows_of(loss))


def install() -> None:
    replace(base, "reduce_weighted_values", reduce_values)
    replace(keras.Model, "_aggregate_additional_loss", add_extra_loss)
