"""Programs that `distribute` must stop, or warn of: python faulty.py CASE"""

import sys
import threading

import keras
import numpy as np
import tensorflow as tf
from common import BATCH, CASES, RANK, case, compiled, data, flat, mlp, record


def loop(step):
    for x, _ in tf.data.Dataset.from_tensor_slices(data(800)).batch(BATCH):
        step(x)


def stepper(model, reduce=tf.reduce_mean, rate=0.001):
    optimizer = keras.optimizers.SGD(rate)

    def step(x):
        with tf.GradientTape() as tape:
            loss = reduce(tf.square(model(x, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


@case
def plain_fit():
    compiled(mlp()).fit(*data(), verbose=0)


@case
def workers():
    """It needs TF_CONFIG. Keras 3's `fit` fails under this strategy."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = mlp()
        step = stepper(model)
        run = tf.function(lambda x: strategy.run(step, [x]))
        dataset = tf.data.Dataset.from_tensor_slices(data(80)[0]).batch(BATCH)
        for x in strategy.experimental_distribute_dataset(dataset):
            run(x)
    print(flat(model.weights[0]))


@case
def parameter_server():
    cluster = tf.train.ClusterSpec({"worker": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]})
    tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.SimpleClusterResolver(cluster))


@case
def inner_step():
    model = mlp()

    def step(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_mean(tf.square(model(x)))
            penalty = tf.linalg.global_norm(inner.gradient(loss, model.trainable_weights))
        assert np.any(outer.gradient(penalty, model.trainable_weights)[0])

    loop(step)


@case
def concrete_function():
    loop(tf.function(stepper(mlp())).get_concrete_function(tf.TensorSpec((None, 10), tf.float64)))


@case
def other_thread():
    thread = threading.Thread(target=plain_fit)
    thread.start()
    thread.join()


@case
def drifting():
    model = mlp()
    step = stepper(model)
    loop(lambda x: (step(x), model.weights[1].assign_add(tf.random.normal([16]))))


@case
def doubtful():
    """Each of these only warns."""
    model = compiled(mlp(keras.layers.BatchNormalization()), jit_compile=True)
    x, y = data()
    noise = np.random.default_rng(RANK).normal(size=x.shape)
    model.fit(x + noise, y, BATCH, validation_data=(x + noise, y), verbose=0)
    loop(tf.function(stepper(model, tf.reduce_sum), jit_compile=True))
    record([flat(weight) for weight in model.weights] + [model.history.history["val_loss"]])


@case
def sums_by_hand():
    """The first loss is right, but warns like any sum. The second is not."""

    def ratio(errors):
        return tf.reduce_sum(errors * tf.cast(errors > 0.1, tf.float32)) / tf.reduce_sum(tf.sqrt(errors + 1))

    keras.utils.set_random_seed(0)
    model = mlp()
    loop(tf.function(stepper(model, ratio, 0.1)))
    record(flat(model.weights[0]))
    loop(stepper(model, lambda errors: tf.reduce_mean(errors) / len(errors)))


@case
def no_data_set():
    step, x = stepper(mlp()), data(800)[0]
    for at in range(0, len(x), BATCH):
        step(x[at : at + BATCH])


CASES[sys.argv[1]]()
print("finished")
