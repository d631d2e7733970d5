"""What a snapshot of `fit` holds: variables, the callbacks' plain attributes, and random states."""

from __future__ import annotations

import collections
import contextlib
import random
from typing import Any

import keras
import numpy as np
from keras import ops

from _hvdshim import arrays, snapshots
from _hvdshim.keras_ranks import is_own
from _hvdshim.native import RESEED, c
from _hvdshim.randomness import streams
from _hvdshim.state import warn_once


def optimizers_of(model: Any) -> list[Any]:
    """A custom step may have several."""
    held = [value for layer in model._flatten_layers() for value in vars(layer).values()]
    held += [item for value in held if isinstance(value, (list, tuple)) for item in value]
    held += [item for value in held if isinstance(value, dict) for item in value.values()]
    return [value for value in held if isinstance(value, keras.src.optimizers.base_optimizer.BaseOptimizer)]


def variables_of(model: Any) -> list[Any]:
    slots = [variable for optimizer in optimizers_of(model) for variable in optimizer.variables]
    return list(
        {id(variable): variable for variable in [*model.variables, *slots, *model.metrics_variables]}.values()
    )


def describe(model: Any) -> list[Any]:
    """Names are left out: they count the layers that the process has made."""
    kinds = [type(part).__name__ for part in [*model._flatten_layers(), *optimizers_of(model)]]
    return [kinds, [[str(variable.dtype), *map(int, variable.shape)] for variable in variables_of(model)]]


def is_tensor(value: Any) -> bool:
    return isinstance(value, keras.Variable) or bool(ops.is_tensor(value))


def attributes_of(callback: Any) -> dict[str, tuple[Any, int]]:
    """Each with a digest if it is text or holds arrays, and so may be a path or a data set that never
    changes."""
    found = {}
    for name, given in () if isinstance(callback, keras.callbacks.ProgbarLogger) else vars(callback).items():
        held: list[Any] = []
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            value = np.asarray(ops.convert_to_numpy(given)) if is_tensor(given) else given
            text = repr(snapshots.encode(value, held))
            if name != "params":
                found[name] = value, arrays.digest([text, *held]) if held or isinstance(value, str) else 0
    return found


def digest_callback(callback: Any) -> dict[str, int]:
    return {name: digest for name, (_, digest) in attributes_of(callback).items()}


def capture_callback(callback: Any, first: dict[str, int]) -> dict[str, Any]:
    plain = attributes_of(callback)
    changed = {
        name: value for name, (value, digest) in plain.items() if not digest or digest != first.get(name)
    }
    state: dict[str, Any] = {"kind": type(callback).__name__, "attributes": changed}
    state["others"] = sorted(vars(callback).keys() - plain.keys())
    if isinstance(callback, keras.callbacks.CSVLogger):  # it empties its file when training begins
        with contextlib.suppress(OSError), open(callback.filename, newline="") as file:
            state["text"] = file.read()
    return state


def restore_attribute(callback: Any, name: str, value: Any) -> None:
    """In place, because the program may hold the same object."""
    old = vars(callback).get(name)
    if is_tensor(old) and hasattr(old, "assign"):
        old.assign(value)
    elif isinstance(old, (list, collections.deque)) and type(old) is type(value):
        old.clear()
        old.extend(value)
    elif isinstance(old, (dict, set)) and isinstance(old, type(value)):
        old.clear()
        old.update(value)
    elif (
        isinstance(old, np.ndarray)
        and old.flags.writeable
        and (old.shape, old.dtype) == (getattr(value, "shape", None), getattr(value, "dtype", None))
    ):
        old[...] = value
    else:
        vars(callback)[name] = ops.convert_to_tensor(value) if is_tensor(old) else value


def restore_callbacks(callbacks: list[Any], states: list[dict[str, Any]]) -> None:
    for callback in callbacks:
        state = next((state for state in states if state["kind"] == type(callback).__name__), None)
        if state is None:
            continue
        states = [other for other in states if other is not state]
        missing = [name for name in state["others"] if vars(callback).get(name) is None]
        if "monitor_op" in missing and hasattr(callback, "_set_monitor_op"):
            missing.remove("monitor_op")
            callback._set_monitor_op()  # done later, it would turn the restored min_delta round again
        if missing and not is_own(type(callback)):
            warn_once(
                f"a snapshot holds only plain data, so {state['kind']} resumes without its "
                f"{', '.join(missing)}"
            )
        for name, value in state["attributes"].items():
            restore_attribute(callback, name, value)
        if "text" in state:
            callback.csv_file.seek(0)
            callback.csv_file.truncate()
            callback.csv_file.write(state["text"])
            callback.csv_file.flush()
            callback.append_header = not state["text"]


def global_generator() -> Any:
    """None until something has used it."""
    return keras.src.backend.common.global_state.get_global_attribute("global_seed_generator")


def capture_random() -> list[Any]:
    version, words, gauss = random.getstate()
    generator = global_generator()
    return [
        (version, np.array(words, np.uint32), gauss),
        np.random.get_state(legacy=False),
        [state.numpy() for state in streams.torch_states()],
        generator and generator.state.numpy(),
    ]


def restore_random(states: list[Any]) -> None:
    if c.policy.partition == RESEED:  # those were rank 0's own
        return
    (version, words, gauss), numpy_state, torch_states, seeds = states
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(numpy_state)
    streams.set_torch_states([streams.torch.from_numpy(state) for state in torch_states if streams.torch])
    if seeds is not None and global_generator():
        global_generator().state.assign(seeds)
