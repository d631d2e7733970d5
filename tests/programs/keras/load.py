"""Opens what exact_saving.py has left, in a process that has no shim."""

import keras
import numpy as np
from common import ON_TORCH, mlp

keras.config.set_x64_mode("explicit_x64")
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
expected = np.load("expected.npz")
blank = mlp(keras.layers.BatchNormalization())
blank.load_weights("model.weights.h5")
for model in (
    keras.saving.load_model("model.keras"),
    keras.saving.load_model("model.h5", compile=False),
    blank,
):
    np.testing.assert_allclose(model.predict(expected["x"], verbose=0), expected["y"], atol=1e-12)
best = keras.saving.load_model("best.keras")
np.testing.assert_allclose(best.predict(expected["x"], verbose=0), expected["best"], atol=1e-12)
if not ON_TORCH:
    import tensorflow as tf

    exported = tf.saved_model.load("exported")
    np.testing.assert_allclose(exported.serve(expected["x"]), expected["y"], atol=1e-12)
print("loaded")
