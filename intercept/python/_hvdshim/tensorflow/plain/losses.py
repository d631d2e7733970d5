"""tf.nn.compute_average_loss, where each rank has batches of its own."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from _hvdshim import tf_bridge
from _hvdshim.state import job, replace


def average_loss(original: Any, per_example_loss: Any, *args: Any, **kwargs: Any) -> Any:
    own = original(per_example_loss, *args, **kwargs)
    if not (job.divided and tf_bridge.is_live()):
        return own
    rows = tf.shape(per_example_loss)[0]
    return tf_bridge.combine_loss(own, rows, rows)


def install() -> None:
    replace(tf.nn, "compute_average_loss", average_loss)
