"""Attaches to TensorFlow and Keras. A program may import one and never use it, so a version or a backend that
cannot be followed is refused only when it trains."""

from __future__ import annotations

import importlib
from typing import Any, Callable

from _hvdshim import rank, verify
from _hvdshim.native import SLICE, c, refuse, why_too_old
from _hvdshim.state import job, replace, warn_once


def forbid(owner: Any, names: str, why: str) -> None:
    for name in names.split():
        if hasattr(owner, name):
            replace(owner, name, lambda *_, **__: refuse(why))


def attach(name: str, framework: Any, parts: str, sharded: str, plain: str) -> str | None:
    """Installs `parts`, and those for the kind of batches. Returns why it could not."""
    version = getattr(framework, "__version__", "0.0")
    if rank.claim(f"{name} {version}"):
        job.shards = c.policy.partition == SLICE and not c.policy.adasum
    if why := why_too_old(framework.__name__, version):
        return why
    try:
        for part in f"{parts} {sharded if job.shards else plain}".split():
            importlib.import_module(f"_hvdshim.{part}").install()
    except (ImportError, AttributeError) as error:
        return f"this version of hvdshim cannot follow {name} {version}: {error}"
    return None


def adapt_tensorflow(tf: Any) -> None:
    parts, sharded = "tf_random tf_functions tf_strategies", "" if verify.is_reference() else "tensorflow"
    if why := attach("TensorFlow", tf, parts, sharded, "tf_data tf_tape tf_losses"):
        forbid(tf.GradientTape, "gradient", why)


def adapt_keras(keras: Any) -> None:
    backend = keras.backend.backend()
    if backend in ("tensorflow", "torch"):
        parts = "keras_layers keras_optimizers keras_fit"
        parts += " keras_resume" if c.is_elastic() else ""
        why = attach("Keras", keras, parts, "", "keras_losses keras_metrics")
    else:
        why = (
            f"distribute cannot train on Keras's {backend} backend; set KERAS_BACKEND to tensorflow or torch"
        )
    if why:
        forbid(keras.Model, "fit train_on_batch", why)
        forbid(keras.optimizers.Optimizer, "apply apply_gradients stateless_apply", why)


def adapt_legacy_keras(keras: Any) -> None:
    why = "distribute needs Keras 3, and the program trains with tf_keras; unset TF_USE_LEGACY_KERAS"
    forbid(keras.Model, "fit train_on_batch", why)
    forbid(keras.optimizers.Optimizer, "apply_gradients", why)
    forbid(keras.optimizers.legacy.Optimizer, "apply_gradients", why)


def adapt_jax(jax: Any) -> None:
    def differentiate(original: Any, *args: Any, **kwargs: Any) -> Any:
        warn_once("JAX's gradients are not combined, so every rank does all of that work alone")
        return original(*args, **kwargs)

    for name in ("grad", "value_and_grad"):
        replace(jax, name, differentiate)


ADAPTERS: dict[str, Callable[[Any], None]] = {
    "tensorflow": adapt_tensorflow,
    "keras": adapt_keras,
    "tf_keras": adapt_legacy_keras,
    "jax": adapt_jax,
}
