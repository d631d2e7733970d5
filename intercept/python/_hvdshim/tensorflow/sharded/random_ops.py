"""Random operations. TensorFlow's generator, Philox, can start anywhere in its stream, so a rank draws only
its rows of exactly the numbers that one process would."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe

from _hvdshim.patching import replace
from _hvdshim.randomness import streams
from _hvdshim.tensorflow import bridge
from _hvdshim.tensorflow.sharded.collectives import split_for, with_length
from _hvdshim.tensorflow.sharded.graphs import Node
from _hvdshim.tensorflow.sharded.tensor_layouts import Layout, Value

PHILOX, AUTOMATIC = 1, 3
BLOCKS_RESERVED = 256  # what a stateful kernel skips in its stream for each number drawn
STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}

PURPOSE = 5

_unseeded = itertools.count()
_seedings = 0  # counts how often TensorFlow has recreated its kernels, as in set_seed


class Stream:
    """The stream of one stateful operation. In one process a single kernel serves batches of every size, so
    all copies of a function must share the stream."""

    def __init__(self, key: int, seed: int) -> None:
        if not (key or seed):  # two zeros ask for a random seed
            key, seed = streams.fresh_seed(PURPOSE), next(_unseeded)
        self.key, self.seed, self.place, self.seedings = key % 2**64, seed % 2**64, 0, _seedings

    def reserve(self, shape: Any) -> list[Any]:
        first = self.place if self.seedings == _seedings else 0
        self.place, self.seedings = first + math.prod(shape.tolist()) * BLOCKS_RESERVED, _seedings
        return [np.array([first, self.seed], np.uint64)]


def draw_stateful(node: Node, given: list[Any], by_path: dict[str, Stream], path: str) -> list[Any]:
    stream = by_path.setdefault(path, Stream(node.attr("seed"), node.attr("seed2")))
    (counter,) = bridge.call(stream.reserve, given[:1], [(tf.uint64, (2,))])
    key = tf.constant([stream.key], tf.uint64)
    more = dict(zip(("minval", "maxval"), given[1:])) or {"dtype": node.attr("dtype")}
    make = getattr(tf.raw_ops, STATELESS[node.type])
    return [make(shape=given[0], key=key, counter=counter, alg=PHILOX, **more)]


def draw_rows(node: Node, inputs: list[Value], batch: int) -> list[Value] | None:
    """Draws only this rank's rows of a dropout mask, or of noise that has the batch's length."""
    if node.type not in ("StatelessRandomUniformV2", "StatelessRandomNormalV2"):
        return None
    shape, dtype = inputs[0].layout.constant, tf.as_dtype(node.attr("dtype"))
    is_philox = inputs[3].layout.constant in ((PHILOX,), (AUTOMATIC,)) and inputs[2].layout.shape == (2,)
    split = split_for(batch, batch) if is_philox and shape and len(shape) > 1 and shape[0] == batch else None
    if not (shape and split):
        return None
    row, per_block = math.prod(shape[1:]), 2 if dtype == tf.float64 else 4
    if not row or any(bound * row % per_block for bound in split.bounds):
        return None
    first, count = split.span(batch)
    counter = inputs[2].whole() + tf.constant([first * row // per_block, 0], tf.uint64)
    rows = getattr(tf.raw_ops, node.type)(
        shape=with_length(shape, 0, count), key=inputs[1].whole(), counter=counter, alg=PHILOX, dtype=dtype
    )
    return [Value(rows, Layout(shape, 0, split), node.line)]


def clear_kernels(original: Any, *args: Any) -> Any:
    global _seedings
    _seedings += 1
    return original(*args)


def install() -> None:
    replace(pywrap_tfe, "TFE_ContextClearCaches", clear_kernels)
