"""Cases that save and resume. They leave their files for load.py."""

import keras
import numpy as np
from common import ON_TORCH, RANK, Counted, Heavy, case, compiled, data, fit, mlp
from keras import layers


def trained(optimizer):
    model = compiled(mlp(layers.BatchNormalization()), optimizer)
    halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    fit(model, callbacks=[halve, keras.callbacks.ModelCheckpoint("best.keras", "loss", save_best_only=True)])
    return model


def resumed(model):
    values = fit(model)
    return {
        **values,
        **{f"slot {index}": slot.numpy() for index, slot in enumerate(model.optimizer.variables)},
    }


@case
def save_and_resume():
    model, x = trained(Heavy(0.2)), data(5)[0]
    for name in ("model.keras", "model.h5"):
        model.save(name)
    model.save_weights("model.weights.h5")
    if not ON_TORCH:
        model.export("exported", verbose=False)
    np.savez(
        "expected.npz",
        x=x,
        y=model.predict(x, verbose=0),
        best=keras.saving.load_model("best.keras").predict(x, verbose=0),
    )
    loaded = keras.saving.load_model("model.keras")
    assert (float(loaded.optimizer.learning_rate), int(loaded.optimizer.iterations)) == (0.05, 40)
    return resumed(loaded)


@case
def only_rank_0_loads():
    """The others have an unbuilt model, and an optimizer with another rate and no slots."""

    def fresh():
        return compiled(keras.Sequential([Counted(), layers.Dense(8, "tanh"), layers.Dense(4)]))

    model = fresh()
    fit(model)
    model.optimizer.learning_rate = 0.002
    model.save("lone.keras")
    model = fresh()
    return resumed(model if RANK else keras.saving.load_model("lone.keras"))
