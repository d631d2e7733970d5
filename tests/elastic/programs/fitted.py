"""A one-process Keras script that saves nothing. Its argument is the kind of input."""

import os
import sys
import time

import keras
import numpy as np
from keras import callbacks, layers
from mishaps import reach, record


class Steps(callbacks.Callback):
    def __init__(self, losses):
        self.losses, self.fit = losses, ""

    def on_train_begin(self, logs=None):
        self.sums = [keras.ops.zeros(()), {"count": keras.Variable(0.0)}]

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.losses.append(logs["loss"])
        self.sums[0] += logs["loss"]
        self.sums[1]["count"].assign_add(1)
        reach(f"{self.fit}{self.epoch}.{batch}")


class Batches(keras.utils.PyDataset):
    order = np.arange(200)

    def __len__(self):
        return 10

    def __getitem__(self, index):
        chosen = self.order[20 * index : 20 * index + 20]
        return x[chosen], y[chosen]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def endless():
    while True:
        chosen = generator.integers(200, size=20)
        yield x[chosen], y[chosen]


def dataset():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(200).batch(20).filter(lambda *_: True)


keras.config.set_x64_mode("explicit_x64")
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
keras.utils.set_random_seed(0)
generator = np.random.default_rng(0)
x = generator.normal(size=(200, 10))
y = (x @ generator.normal(size=(10, 4))).argmax(1)
inputs = {
    "arrays": lambda: {"x": x, "y": y, "batch_size": 20},
    "pydataset": lambda: {"x": Batches()},
    "endless": lambda: {"x": endless(), "steps_per_epoch": 10},
    "dataset": lambda: {"x": dataset()},
}[sys.argv[1]]
width = int(os.environ.get("WIDTH", 16))
model = keras.Sequential([layers.Dense(width, "tanh"), layers.BatchNormalization(), layers.Dense(4)])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(
    keras.optimizers.Adam(0.05),
    loss,
    metrics=["accuracy"],
    steps_per_execution=3 if "threes" in sys.argv else 1,
)
steps = Steps(losses := [])
watchers = [
    callbacks.ReduceLROnPlateau(patience=2, min_delta=10),
    callbacks.EarlyStopping(patience=4, min_delta=10, restore_best_weights="best" in sys.argv),
    callbacks.CSVLogger("log.csv"),
    steps,
]
if "twice" in sys.argv:
    watchers.append(callbacks.LambdaCallback(on_epoch_end=lambda *_: time.sleep(0.25)))
history = model.fit(
    **inputs(), epochs=9, validation_data=(x[:40], -y[:40] % 4), callbacks=watchers, verbose=0
).history
if "twice" in sys.argv:
    steps.fit = "again"
    model.fit(**inputs(), epochs=2, callbacks=[steps], verbose=0)
weights = {str(index): weight.numpy().ravel() for index, weight in enumerate(model.weights)}
record(
    **weights,
    **history,
    steps=losses,
    mean=[float(steps.sums[0] / steps.sums[1]["count"])],
    log=np.loadtxt("log.csv", delimiter=",", skiprows=1).ravel(),
)
