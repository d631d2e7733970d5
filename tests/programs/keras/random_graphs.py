"""Seeded chains of operations on a sharded tensor, and their gradients: random_graphs.py COUNT"""

import random
import sys

import numpy as np
import tensorflow as tf
from common import flat, record


def axis(x, draw):
    return draw.randrange(-len(x.shape), len(x.shape))


def like(shape, draw):
    return tf.constant(np.random.default_rng(draw.getrandbits(32)).normal(size=shape))


def broadcast(x, draw):
    shape = [length if draw.random() < 0.6 else 1 for length in x.shape][draw.randrange(len(x.shape)) :]
    other = like([2, *x.shape] if draw.random() < 0.2 else shape, draw)
    return draw.choice([tf.add, tf.multiply, tf.maximum, lambda a, b: tf.where(b > 0, a, b)])(x, other)


def reduce(x, draw):
    function = draw.choice([tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_logsumexp])
    return function(x, list({axis(x, draw) % len(x.shape) for _ in range(2)}), keepdims=draw.random() < 0.5)


def reshape(x, draw):
    shape, at = list(x.shape), draw.randrange(len(x.shape))
    factor = next((factor for factor in (2, 3) if shape[at] % factor == 0), 1)
    parts = draw.choice([[factor, -1], [-1, factor], [-1]])
    return tf.reshape(x, [*shape[:at], *parts, *shape[at + 1 + (len(parts) == 1) :]])


def index(x, draw):
    kinds = [slice(None), slice(None), slice(None, None, -1), slice(0, 2), 0, None]
    items = [draw.choice(kinds) for _ in range(draw.randint(1, len(x.shape)))]
    items.insert(draw.randint(0, len(items)), ...)
    return x[tuple(items)]


def gather(x, draw):
    at = axis(x, draw) % len(x.shape)
    shared = draw.randint(0, at)
    indices = np.random.default_rng(0).integers(x.shape[at], size=[*x.shape[:shared], 2])
    return tf.gather(x, indices, axis=at, batch_dims=shared)


def look_up(x, draw):
    at = axis(x, draw)
    chosen = tf.argmax(x, at)
    hot = tf.one_hot(chosen, x.shape[at], axis=at % len(x.shape), dtype=x.dtype)
    return x * hot + tf.expand_dims(tf.gather(like([x.shape[at]], draw), chosen), at)


def einsum(x, draw):
    letters = "abcdefgh"[: len(x.shape)]
    shared = draw.sample(letters, draw.randint(1, len(letters)))
    kept = [letter for letter in letters + "z" if letter not in shared or draw.random() < 0.5]
    draw.shuffle(kept)
    other = like([*(x.shape[letters.index(letter)] for letter in shared), 2], draw)
    return tf.einsum(f"{letters},{''.join(shared)}z->{''.join(kept)}", x, other)


def matmul(x, draw):
    x, first = tf.reshape(x, [1, -1]) if len(x.shape) < 2 else x, draw.random() < 0.5
    return tf.matmul(x, x, transpose_a=first, transpose_b=not first) / 4


def pad(x, draw):
    return tf.pad(x, [[draw.randint(0, 1), 0] for _ in x.shape], draw.choice(["CONSTANT", "SYMMETRIC"]))


OPERATIONS = [
    *(broadcast, reduce, reshape, index, gather, look_up, einsum, matmul, pad),
    lambda x, draw: tf.transpose(x, draw.sample(range(len(x.shape)), len(x.shape))),
    lambda x, draw: tf.concat([x, tf.tanh(x)], axis(x, draw)),
    lambda x, draw: tf.stack([x, tf.sin(x)], axis(x, draw)),
    lambda x, draw: tf.add_n(tf.unstack(x, axis=axis(x, draw))),
    lambda x, draw: tf.split(x, [1, -1], axis(x, draw))[0],
    lambda x, draw: tf.squeeze(tf.expand_dims(x, at := axis(x, draw)), at),
    lambda x, draw: tf.tile(x, [draw.randint(1, 2) for _ in x.shape]),
    lambda x, draw: tf.broadcast_to(x, [2, *x.shape]),
    lambda x, draw: tf.slice(x, [0] * len(x.shape), [draw.choice([-1, 1, length]) for length in x.shape]),
    lambda x, draw: tf.cumsum(tf.reverse(x, [axis(x, draw)]), axis(x, draw)),
    lambda x, draw: tf.nn.softmax(x, axis(x, draw)),
    lambda x, draw: tf.math.top_k(x, 1).values,
    lambda x, draw: tf.map_fn(lambda row: tf.tanh(row) + tf.reduce_mean(row), x),
    lambda x, draw: tf.nn.experimental.stateless_dropout(x, 0.3, [1, 2]),
]


def run(seed):
    draw = random.Random(seed)
    batch = draw.choice([3, 4, 6, 7])
    weights = tf.Variable(like([4, 6], draw))

    @tf.function(autograph=False)
    def step(inputs):
        with tf.GradientTape() as tape:
            x = tf.reshape(inputs @ weights, [batch, 2, 3])
            for _ in range(5):
                x = draw.choice(OPERATIONS)(x, draw)
                x = x if 0 < len(x.shape) < 5 else tf.reshape(x, [-1])[:50]
            loss = tf.reduce_sum(tf.sin(x))
        return x, tape.gradient(loss, weights)

    return {"values": dict(zip(("result", "gradient"), map(flat, step(like([batch, 4], draw)))))}


record({str(seed): run(seed) for seed in range(int(sys.argv[1]))})
