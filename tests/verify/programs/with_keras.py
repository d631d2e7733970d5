"""`fit` with no seed, or with "tape" an eager loop. With "fault", the loss depends on the ranks."""

import os
import sys

import keras
import numpy as np

factor = int(os.environ.get("HVDSHIM_SIZE", 1)) if "fault" in sys.argv else 1
x = np.random.normal(size=(96, 12)).astype("float32")
y = x[:, :4].argmax(1)
layers = [
    keras.layers.Dense(32),
    keras.layers.BatchNormalization(),
    keras.layers.Activation("tanh"),
    keras.layers.Dense(4),
]
model = keras.Sequential([keras.Input((12,)), *layers])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras.optimizers.Adam(0.003)
if "tape" in sys.argv:
    import tensorflow as tf

    for inputs, labels in tf.data.Dataset.from_tensor_slices((x, y)).shuffle(96).batch(24).repeat(5):
        with tf.GradientTape() as tape:
            value = loss(labels, model(inputs, training=True)) * factor
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
        print("loss", float(value))
else:
    model.compile(optimizer, loss, loss_weights=[factor])
    model.fit(x, y, batch_size=24, epochs=5)
