"""Refuses programs that use tf.distribute, since they are not written for one process."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from _hvdshim.native import refuse_distributed
from _hvdshim.patching import replace

HARMLESS = ("_DefaultDistributionStrategy", "OneDeviceStrategy")


def create(original: Any, thing: Any, *args: Any, **kwargs: Any) -> None:
    name = type(thing).__name__.replace("CollectiveAllReduce", "MultiWorkerMirrored")
    if not name.startswith(HARMLESS):
        refuse_distributed(f"uses tf.distribute's {name}")
    original(thing, *args, **kwargs)


def install() -> None:
    # The first three would wait for their cluster before they reach the base class's __init__.
    for kind in (
        tf.distribute.MultiWorkerMirroredStrategy,
        tf.distribute.ParameterServerStrategy,
        tf.distribute.Server,
        distribute_lib.StrategyBase,
    ):
        replace(kind, "__init__", create)
