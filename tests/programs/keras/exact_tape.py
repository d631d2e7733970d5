"""Cases for the TensorFlow backend."""

import itertools

import keras
import numpy as np
import tensorflow as tf
from common import BATCH, RANK, Counted, case, compiled, cross_entropy, data, fit, mlp, state, tokens
from keras import layers


def batches(arrays=None):
    return tf.data.Dataset.from_tensor_slices(arrays or data()).shuffle(500).batch(BATCH)


def train(model, loss_of, dataset=None, wrap=tf.function, optimizer=None):
    optimizer, mean, losses = optimizer or keras.optimizers.Adam(0.01), keras.metrics.Mean(), []

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), 2.0)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights))
        mean(loss)
        return mean.result() if loss.shape.rank else loss

    dataset = batches() if dataset is None else dataset
    for _ in range(2):
        losses += [float(step(x, y)) for x, y in dataset]
    return state(model, losses=losses, mean=mean.result())


def eagerly(step):
    return step


@case
def fit_on_tf_data():
    return fit(compiled(mlp()), batches().prefetch(2), validation_data=batches(data(50)), shuffle=False)


@case
def tape_in_function():
    return train(mlp(layers.BatchNormalization()), cross_entropy())


@case
def eager_tape_with_own_loss():
    def loss_of(y, logits):
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
        if next(steps) < 5:
            return tf.reduce_mean(tf.boolean_mask(losses, y > 0))
        return tf.sqrt(tf.reduce_mean(losses))

    steps = itertools.count()

    return train(mlp(layers.BatchNormalization()), loss_of, batches(data(410)), eagerly)


@case
def sum_over_count():
    summed = cross_entropy(reduction="sum")

    def loss_of(y, logits):
        per_sample = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
        by_count = summed(y, logits) / tf.cast(tf.shape(y)[0], tf.float64)
        by_constant = tf.truediv(summed(y, logits), tf.constant(10, tf.float64))
        return by_count + by_constant + tf.nn.compute_average_loss(per_sample, None, BATCH)

    return train(mlp(), loss_of, optimizer=keras.optimizers.SGD(0.1))


@case
def loss_for_each_sample():
    return train(mlp(), lambda y, logits: cross_entropy(reduction=None)(y, logits) / 50)


@case
def loss_for_each_output():
    return train(mlp(), lambda y, logits: tf.reduce_mean(tf.square(logits - 1), axis=0), wrap=eagerly)


@case
def sparse_words_and_positions():
    class Positions(layers.Layer):
        def build(self, shape):
            self.table = layers.Embedding(6, 8)
            self.table.build()

        def call(self, x):
            return x + self.table(tf.range(6))

    model = keras.Sequential([Counted(), layers.Embedding(30, 8), Positions(), layers.Dense(4)])
    return train(model, cross_entropy(), batches(tokens()))


@case
def plain_variables():
    weights, unused, losses = tf.Variable(np.random.randn(10, 4)), tf.Variable(1.0), []
    source = iter(batches(data()).repeat())
    for _ in range(30):
        x, y = next(source)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ weights - tf.one_hot(y, 4, dtype=tf.float64)))
            loss += 0.01 * tf.reduce_sum(tf.square(weights))
        found = tape.gradient(loss, {"weights": weights, "unused": unused})
        assert found["unused"] is None
        weights.assign_sub(0.1 * found["weights"])
        losses.append(float(loss))
    return {"weights": weights, "losses": losses}


@case
def two_models_and_a_penalty():
    """Both tapes are still open when the gradients are taken."""
    maker, critic = mlp(outputs=10), mlp(outputs=1)
    optimizers = keras.optimizers.SGD(0.05), keras.optimizers.SGD(0.05)

    @tf.function(input_signature=[tf.TensorSpec((None, 10), tf.float64)])
    def step(x):
        with tf.GradientTape() as first, tf.GradientTape() as second:
            made = maker(x, training=True)
            with tf.GradientTape() as inner:
                inner.watch(made)
                score = critic(made, training=True)
            penalty = tf.reduce_mean(tf.square(tf.norm(inner.gradient(score, made), axis=1) - 1))
            losses = -tf.reduce_mean(score), tf.reduce_mean(score - critic(x)) + penalty
            found = [
                tape.gradient(loss, model.trainable_weights)
                for tape, loss, model in zip((first, second), losses, (maker, critic))
            ]
        for optimizer, gradients, model in zip(optimizers, found, (maker, critic)):
            optimizer.apply(gradients, model.trainable_weights)
        return losses

    losses = [step(x) for x, _ in batches(data(600))]
    return state(maker, critic=critic.weights[0], losses=losses)


@case
def validation_between_steps():
    """The program also reads a batch ahead, and its forward pass is a function under an eager tape."""
    model, optimizer = mlp(layers.BatchNormalization()), keras.optimizers.SGD(0.01)
    forward, hits = tf.function(lambda x: model(x, training=True)), []
    validation, waiting = iter(batches(data(40)).repeat()), []
    for index, batch in enumerate(batches(data(610))):
        waiting.append(batch)
        if index % 5 == 4:
            x, y = next(validation)
            hits.append(np.sum(np.argmax(model(x), 1) == y))
        if index:
            x, y = waiting.pop(0)
            with tf.GradientTape() as tape:
                loss = cross_entropy(reduction="sum")(y, forward(x))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return state(model, hits=hits)


@case
def only_rank_0_restores():
    def fresh():
        model, optimizer = mlp(layers.BatchNormalization()), keras.optimizers.Adam(0.01)
        return model, optimizer, tf.train.Checkpoint(model=model, optimizer=optimizer)

    model, optimizer, checkpoint = fresh()
    train(model, cross_entropy(), optimizer=optimizer)
    path = checkpoint.write("checkpoint/state")
    model, optimizer, checkpoint = fresh()
    if RANK == 0:
        optimizer.build(model.trainable_weights)
        checkpoint.read(path)
    return train(model, cross_entropy(), wrap=eagerly, optimizer=optimizer)
