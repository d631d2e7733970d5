"""Seeds for TensorFlow's stateful random operations, each of which gets its seeds when it is created."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import tensorflow as tf
from tensorflow.python.data.util import random_seed as data_seed
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import stateful_random_ops

from _hvdshim.call_sites import stack_digest
from _hvdshim.native import c
from _hvdshim.patching import replace
from _hvdshim.plain_step_state import plain
from _hvdshim.randomness import streams

LIMIT = 2**31 - 1
PURPOSE = 4
FRAMES_TO_OPERATION = 3  # skips the two frames that `replace` adds

_made = itertools.count(1)  # counts data sets and generators
# Counts traced operations for the shared and the own stream apart, as ranks retrace for their own shapes.
_traced = [itertools.count(1), itertools.count(1)]
_fresh: list[int] = []


def get_seed(original: Any, op_seed: Any) -> tuple[Any, Any]:
    seed, second = original(op_seed)
    if seed is None:
        # Eager calls with equal seeds share a kernel, whose stream continues. Each new seed would leak one.
        place = 0 if tf.executing_eagerly() else next(_traced[plain.draws_own()])
        operation = sys._getframe(FRAMES_TO_OPERATION).f_lineno
        seed = streams.fresh_seed(PURPOSE) % LIMIT
        second = hash((stack_digest(), operation, place, *_fresh)) % LIMIT
    return (seed + c.policy.rank + 1) % LIMIT if plain.draws_own() and isinstance(seed, int) else seed, second


def seed_dataset(original: Any, *args: Any, **kwargs: Any) -> Any:
    _fresh.append(next(_made))
    try:
        with plain.divided_for_now(False):
            return original(*args, **kwargs)
    finally:
        _fresh.clear()


def seed_generator(original: Any, shape: Any, dtype: Any = tf.int64) -> Any:
    seed = [streams.fresh_seed(PURPOSE), next(_made)]
    return tf.random.stateless_uniform(shape, seed, None, None, dtype)


def install() -> None:
    replace(random_seed, "get_seed", get_seed)
    replace(data_seed, "get_seed", seed_dataset)
    replace(stateful_random_ops, "non_deterministic_ints", seed_generator)
