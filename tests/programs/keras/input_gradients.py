"""Under Adasum, the gradient for a step's input is that of the rank's own mean."""

import numpy as np
import tensorflow as tf

w = tf.Variable(np.arange(3.0))


def step(x):
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        loss = tf.nn.compute_average_loss(tf.reduce_sum(x * w, 1))
    return tape.gradient(loss, x), tape.gradient(loss, [x, w])[0]


for run in (step, tf.function(step)):
    rows = set()
    for x in tf.data.Dataset.from_tensor_slices(np.ones((30, 3))).batch(5):
        rows.add(len(x))
        for gradient in run(x):
            assert np.allclose(gradient, w / len(x)), (len(x), gradient)
    assert min(rows) < 5, rows
