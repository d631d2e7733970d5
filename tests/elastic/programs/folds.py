"""Trains a model for each column, and skips those that it has saved."""

import os
import time

import keras
import numpy as np
from mishaps import reach, record

x = np.random.default_rng(0).normal(size=(64, 3))
for fold in range(3):
    if os.path.exists(f"{fold}.keras"):
        continue
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    pace = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _, fold=fold: (time.sleep(0.3), reach(f"{fold}.{epoch}"))
    )
    batches = ((x, x[:, column]) for column in [fold] * 40)
    model.fit(batches, epochs=4, steps_per_epoch=10, callbacks=[pace], shuffle=False, verbose=0)
    model.save(f"{fold}.keras")
record(kernels=np.ravel([keras.saving.load_model(f"{fold}.keras").weights[0].numpy() for fold in range(3)]))
