"""Cases for both backends."""

import collections

import keras
import numpy as np
from common import BATCH, ON_TORCH, Counted, case, compiled, cross_entropy, data, fit, mlp, state, tokens
from keras import layers, ops


@case
def dense_with_callbacks():
    calls, losses = collections.Counter(), []

    class Watch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            calls["train"] += 1
            losses.append(logs["loss"])

        def on_test_batch_end(self, batch, logs):
            calls["test"] += 1

    model = mlp(width=1024, kernel_regularizer="l2", activity_regularizer=keras.regularizers.L2(1e-3))
    callbacks = [
        Watch(),
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=10),
        keras.callbacks.EarlyStopping("loss", min_delta=10, patience=2),
    ]
    compiled(model, keras.optimizers.AdamW(0.003, global_clipnorm=0.5))
    values = fit(model, *data(510), epochs=9, validation_split=0.2, callbacks=callbacks)
    assert len(values["loss"]) == 3
    return {**values, "calls": list(calls.values()), "losses": losses}


@case
def conv_with_batch_norm():
    model = keras.Sequential(
        [
            keras.Input((6, 6, 1)),
            Counted(),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(momentum=0.8),
            layers.Activation("tanh"),
            layers.Flatten(),
            layers.BatchNormalization(),
            layers.Dense(4),
        ]
    )
    return fit(compiled(model, keras.optimizers.SGD(0.05, 0.9)), *data(410, (6, 6, 1)))


@case
def embedding_with_mask():
    inputs = keras.Input((6,), dtype="int32")
    words = layers.Embedding(30, 8, mask_zero=True)(Counted()(inputs))
    model = keras.Model(inputs, layers.Dense(4)(layers.BatchNormalization()(words)))
    return fit(compiled(model, keras.optimizers.Adam(0.01, clipnorm=0.05)), *tokens())


@case
def sample_weights_and_two_outputs():
    inputs = keras.Input((10,), name="x")
    hidden = layers.Dense(8, "tanh")(Counted()(inputs))
    model = keras.Model({"x": inputs}, [layers.Dense(4)(hidden), layers.Dense(1, "sigmoid")(hidden)])
    model.compile(
        keras.optimizers.RMSprop(0.01),
        [
            cross_entropy(reduction="mean_with_sample_weight"),
            keras.losses.BinaryCrossentropy(reduction="sum"),
        ],
        loss_weights=[1, 0.1],
        metrics=[["accuracy"], [keras.metrics.AUC(), keras.metrics.TruePositives()]],
        weighted_metrics=[["accuracy"], ["mae"]],
    )
    x, y = data()
    weights = np.random.rand(len(x)) * (np.random.rand(len(x)) < 0.6)
    return fit(model, {"x": x}, [y, y[:, None] % 2 * 1.0], sample_weight=[weights, 1 - weights])


@case
def own_loss_and_metrics():
    class Worst(keras.Metric):
        def __init__(self):
            super().__init__(name="worst")
            self.worst = self.add_variable((), "zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.worst.assign(ops.maximum(self.worst, ops.max(ops.abs(y_true - y_pred))))

        def result(self):
            return self.worst

    def ratio(y_true, y_pred):
        return ops.sqrt(ops.sum(ops.square(y_true - y_pred)) / ops.sum(ops.abs(y_true)))

    x, _ = data()
    return fit(
        compiled(mlp(), loss=ratio, metrics=[Worst(), ratio, keras.metrics.CosineSimilarity(axis=0)]),
        x,
        x[:, :4],
    )


@case
def generator_and_steps_per_execution():
    x, y = data()

    def batches():
        while True:
            chosen = np.random.choice(len(x), BATCH)
            yield x[chosen], y[chosen]

    model = compiled(mlp(), keras.optimizers.SGD(0.1, gradient_accumulation_steps=2), steps_per_execution=3)
    return fit(model, batches(), steps_per_epoch=15, shuffle=False)


@case
def py_dataset_and_loss_scale():
    class Batches(keras.utils.PyDataset):
        x, y = data()

        def __len__(self):
            return len(self.x) // BATCH

        def __getitem__(self, index):
            return self.x[index * BATCH :][:BATCH], self.y[index * BATCH :][:BATCH]

    optimizer = keras.optimizers.SGD(0.1, clipvalue=0.02, loss_scale_factor=128.0, use_ema=True)
    return fit(compiled(mlp(), optimizer), Batches(workers=2), class_weight={0: 3.0, 1: 0.5, 2: 1.0, 3: 1.0})


@case
def train_on_batch():
    model, (x, y) = compiled(mlp()), data(600)
    logs = [model.train_on_batch(x[at : at + BATCH], y[at : at + BATCH]) for at in range(0, len(x), BATCH)]
    return state(model, logs=logs)


@case
def custom_train_step():
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.tracker = mlp(), keras.metrics.Mean("tracked")
            self.seen, self.summed = keras.metrics.Sum("seen"), keras.metrics.Sum("summed")

        def loss_of(self, x, y):
            return ops.mean(ops.square(self.body(x, training=True) - y))

        def train_step(self, batch):
            weights = self.body.trainable_weights
            if ON_TORCH:
                self.zero_grad()
                loss = self.loss_of(*batch)
                loss.backward()
                gradients, loss = [weight.value.grad for weight in weights], loss.detach()
            else:
                import tensorflow as tf

                with tf.GradientTape() as tape:
                    loss = self.loss_of(*batch)
                gradients = tape.gradient(loss, weights)
            self.optimizer.apply(gradients, weights)
            self.tracker.update_state(loss)
            self.seen.update_state(ops.shape(batch[0])[0])
            self.summed.update_state(loss)
            return {**self.get_metrics_result(), "loss": loss, "plain": ops.mean(batch[0])}

        def call(self, x):
            return self.body(x)

    model, (x, _) = Custom(), data()
    model.compile(keras.optimizers.Adam(0.01))
    return fit(model, x, x[:, :4])
