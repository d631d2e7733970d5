"""What a snapshot of `fit` holds: variables, the callbacks' plain attributes, and random states."""

from __future__ import annotations

import collections
import contextlib
import itertools
import random
from typing import Any

import keras
import numpy as np
from keras import ops

from _hvdshim.keras.collectives import is_own
from _hvdshim.keras.resume import snapshots
from _hvdshim.native import RESEED, c, warn_once
from _hvdshim.numpy_ops import arrays
from _hvdshim.randomness import streams

MARK = "hvdshim tensor"


def optimizers_of(model: Any) -> list[Any]:
    """All optimizers that the model's layers hold. A custom step may use several."""
    held = [value for layer in model._flatten_layers() for value in vars(layer).values()]
    held += [item for value in held if isinstance(value, (list, tuple)) for item in value]
    held += [item for value in held if isinstance(value, dict) for item in value.values()]
    return [value for value in held if isinstance(value, keras.src.optimizers.base_optimizer.BaseOptimizer)]


def variables_of(model: Any) -> list[Any]:
    slots = [variable for optimizer in optimizers_of(model) for variable in optimizer.variables]
    by_id = {id(variable): variable for variable in [*model.variables, *slots, *model.metrics_variables]}
    return list(by_id.values())


def describe(model: Any) -> list[Any]:
    """The model's structure, without names, which depend on how many layers the process has made."""
    kinds = [type(part).__name__ for part in [*model._flatten_layers(), *optimizers_of(model)]]
    return [kinds, [[str(variable.dtype), *map(int, variable.shape)] for variable in variables_of(model)]]


def lower(value: Any) -> Any:
    """Replaces tensors by arrays that are tagged with MARK."""
    if isinstance(value, keras.Variable) or ops.is_tensor(value):
        return {MARK: (hasattr(value, "assign"), np.asarray(ops.convert_to_numpy(value)))}
    if isinstance(value, dict):
        return {key: lower(item) for key, item in value.items()}
    return type(value)(map(lower, value)) if type(value) in (list, tuple, collections.deque) else value


def lift(old: Any, value: Any) -> Any:
    """The reverse of `lower`. It fills `old` in place if it can, since the program may hold that object."""
    if isinstance(value, dict) and MARK in value:
        is_variable, array = value[MARK]
        if hasattr(old, "assign"):
            old.assign(array)
        elif getattr(old, "requires_grad", False) and old.shape == array.shape:
            old.data.copy_(ops.convert_to_tensor(array))
        else:
            return (keras.Variable if is_variable else ops.convert_to_tensor)(array, dtype=str(array.dtype))
        return old
    if isinstance(value, np.ndarray) and isinstance(old, np.ndarray) and old.flags.writeable:
        if (old.shape, old.dtype) != (value.shape, value.dtype):
            return value
        old[...] = value
        return old
    is_alike = isinstance(old, type(value))
    if isinstance(value, dict):
        value = {key: lift(old.get(key) if is_alike else None, item) for key, item in value.items()}
    elif isinstance(value, (list, tuple, collections.deque)):
        old_items = itertools.chain(old if is_alike else (), itertools.repeat(None))
        value = type(value)(map(lift, old_items, value))
    if not (is_alike and hasattr(old, "clear")):
        return value
    old.clear()
    (old.update if hasattr(old, "update") else old.extend)(value)
    return old


def attributes_of(callback: Any) -> dict[str, tuple[Any, int]]:
    """The callback's attributes that are plain data, with their digests."""
    found = {}
    for name, given in () if isinstance(callback, keras.callbacks.ProgbarLogger) else vars(callback).items():
        held: list[Any] = []
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            text = repr(snapshots.encode(value := lower(given), held))
            found[name] = value, arrays.digest([text, *held])
    return found


class Followed:
    """A callback in a snapshot. Only what has changed since training began is saved, because the program sets
    the rest, such as a patience, a path or a data set."""

    def __init__(self, callback: Any) -> None:
        self.callback, self.first = callback, dict(vars(callback))
        self.digests = {name: digest for name, (_, digest) in attributes_of(callback).items()}

    def capture(self) -> dict[str, Any]:
        callback, plain = self.callback, attributes_of(self.callback)
        changed = {name: value for name, (value, digest) in plain.items() if digest != self.digests.get(name)}
        rest = ((name, value) for name, value in vars(callback).items() if name not in plain)
        others = [name for name, value in rest if name in self.digests or value is not self.first.get(name)]
        state: dict[str, Any] = {"kind": type(callback).__name__, "attributes": changed, "others": others}
        # CSVLogger empties its file when training begins.
        if isinstance(callback, keras.callbacks.CSVLogger):
            with contextlib.suppress(OSError), open(callback.filename, newline="") as file:
                state["text"] = file.read()
        return state

    def restore(self, state: dict[str, Any]) -> None:
        callback, own = self.callback, vars(self.callback)
        # Undo the on_epoch_begin that the callback has seen on the way to the snapshot.
        own.update({name: value for name, value in self.first.items() if isinstance(value, (int, float))})
        if "monitor_op" in state["others"] and hasattr(callback, "_set_monitor_op"):
            callback._set_monitor_op()  # a later call would flip the restored min_delta's sign again
        missing = ", ".join(name for name in state["others"] if name != "monitor_op")
        if missing and not is_own(type(callback)):
            warn_once(f"a snapshot holds only plain data, so {state['kind']} resumes without its {missing}")
        for name, value in state["attributes"].items():
            own[name] = lift(own.get(name), value)
        if "text" in state:
            callback.csv_file.seek(0)
            callback.csv_file.truncate()
            callback.csv_file.write(state["text"])
            callback.csv_file.flush()
            callback.append_header = not state["text"]


def restore_callbacks(callbacks: list[Followed], states: list[dict[str, Any]]) -> None:
    for followed in callbacks:
        state = next((state for state in states if state["kind"] == type(followed.callback).__name__), None)
        if state:
            states = [other for other in states if other is not state]
            followed.restore(state)


def global_generator() -> Any:
    """Keras's global seed generator, or None until something has used it."""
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
    if c.policy.partition == RESEED:  # the saved states are rank 0's own stream
        return
    (version, words, gauss), numpy_state, torch_states, seeds = states
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(numpy_state)
    streams.set_torch_states([streams.torch.from_numpy(state) for state in torch_states if streams.torch])
    if seeds is not None and global_generator():
        global_generator().state.assign(seeds)
