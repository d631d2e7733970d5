"""Sets no seed, and records what it has drawn."""

import os

import keras
import numpy as np
import tensorflow as tf
from common import BATCH, compiled, data, flat, mlp, record

drawn = {"dropout": [], "graph": [], "eager": [], "numpy": [], "order": []}
dropout, optimizer, model = keras.layers.Dropout(0.5), keras.optimizers.SGD(), mlp()
x, y = data(4 * BATCH)


@tf.function
def step(x):
    noise = tf.random.normal([8])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True)))
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return noise, dropout(tf.ones(64), training=True)


dataset = tf.data.Dataset.from_tensor_slices((x, np.arange(len(x)))).shuffle(100).batch(BATCH)
for _ in range(2):
    for inputs, numbers in dataset:
        for name, value in zip(
            drawn, (*step(inputs)[::-1], tf.random.uniform([8]), np.random.rand(len(inputs)), numbers)
        ):
            drawn[name].append(flat(value))
after = [*flat(tf.random.uniform([4])), np.random.rand(), *flat(tf.random.get_global_generator().normal([2]))]
compiled(model).fit(x, y, BATCH, verbose=0)
model.save(f"rank{os.environ['HVDSHIM_RANK']}.keras")
record({**drawn, "after": after, "weights": flat(model.weights[0]), "sees": "TF_CONFIG" in os.environ})
print("finished")
