"""tf.nn.compute_average_loss, where each rank has batches of its own."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain
from _hvdshim.tensorflow import bridge


def average_loss(original: Any, per_example_loss: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(per_example_loss, *args, **kwargs)
    if not (plain.divided and bridge.is_live()):
        return own
    return bridge.combine_loss(own, tf.shape(per_example_loss)[0])


def install() -> None:
    replace(tf.nn, "compute_average_loss", average_loss)
