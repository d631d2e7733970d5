"""Horovod's options. Alone, each case does by hand what its option does on RANKS ranks."""

import os

import keras
import numpy as np
from common import BATCH, ON_TORCH, RANK, case, compiled, cross_entropy, data, fit, mlp, run_cases, state

ALONE, RANKS = "HVDSHIM_RANK" not in os.environ, 3


def train(groups, loop):
    """Each group of rows is a batch."""
    (x, y), model = data(), compiled(mlp(), keras.optimizers.SGD(0.1, 0.9))
    batches = ((x[rows], y[rows]) for rows in groups)
    if not loop:
        model.fit(batches, shuffle=False, verbose=0)
        return state(model)
    import tensorflow as tf

    signature = tf.TensorSpec((None, 10), tf.float64), tf.TensorSpec((None,), tf.int64)
    for inputs, labels in tf.data.Dataset.from_generator(lambda: batches, output_signature=signature):
        with tf.GradientTape() as tape:
            loss = cross_entropy()(labels, model(inputs, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return state(model)


def by_fit_and_loop(groups):
    loops = [False] if ON_TORCH else [False, True]
    return {f"{loop} {name}": value for loop in loops for name, value in train(groups, loop).items()}


def rows(count):
    return list(np.arange(count * BATCH).reshape(count, BATCH))


def merged(groups):
    return [np.concatenate(groups[at : at + RANKS]) for at in range(0, len(groups), RANKS)]


@case
def alternate():
    """The first batch is whole, and the last turn lacks a rank."""
    first, *rest = rows(18)
    return by_fit_and_loop([first, *(merged(rest) if ALONE else rest)])


@case
def off():
    """The last rank runs out first."""
    return by_fit_and_loop(merged(rows(17)) if ALONE else rows(17)[RANK::RANKS])


@case
def sum_and_scale():
    """op = sum, and lr_scale = 2 after lr_warmup = 4."""

    class Scaled(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * RANKS * (1 + keras.ops.minimum(keras.ops.cast(step, "float64") / 4, 1))

    return fit(compiled(mlp(), keras.optimizers.SGD(Scaled() if ALONE else 0.01)))


@case
def adasum():
    return fit(compiled(mlp(keras.layers.BatchNormalization())), epochs=4)


run_cases()
