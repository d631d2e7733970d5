"""keras.losses.Loss with plain batches: each gives the value for the batches of all ranks."""

from __future__ import annotations

from typing import Any

import keras
from keras import ops
from keras.src.losses import loss as base

from _hvdshim import keras_ranks
from _hvdshim.keras_ranks import bridge, is_divided, rows_of
from _hvdshim.state import job, replace


def reduce_values(
    original: Any,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: Any = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    own = original(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
    if not keras_ranks.is_live() or len(own.shape) or not len(getattr(values, "shape", ())):
        return own
    is_sum = reduction == "sum"
    # On a whole batch, the library learns how many rows a sum has.
    if not (job.divided or (is_sum and bridge.may_need_gradients())):
        return own
    if reduction == "mean_with_sample_weight" and (sample_weight is not None or mask is not None):
        weights = base.apply_mask(sample_weight, mask, dtype=own.dtype, reduction="sum")
        is_sum, terms = not len(getattr(weights, "shape", ())), ops.sum(weights)
    elif mask is not None:
        terms = keras_ranks.count_of(mask)
    else:
        terms = ops.size(values)
    return bridge.combine_loss(own, is_sum, terms, rows_of(values))


def add_extra_loss(original: Any, model: Any, loss: Any) -> Any:
    """Keras adds up what a layer has given to `add_loss`."""
    own = original(model, loss)
    if not len(loss.shape) or not is_divided():
        return own
    return bridge.combine_loss(own, True, ops.size(loss), rows_of(loss))


def install() -> None:
    replace(base, "reduce_weighted_values", reduce_values)
    replace(keras.Model, "_aggregate_additional_loss", add_extra_loss)
