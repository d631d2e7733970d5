"""Calls of traced functions. Each runs as a copy that is partitioned for the shapes of its arguments."""

from __future__ import annotations

import collections
import weakref
from typing import Any, NamedTuple, Sequence

import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.ops import handle_data_util

from _hvdshim import sites, tf_gradients
from _hvdshim.native import c, refuse
from _hvdshim.state import job, replace
from _hvdshim.tensorflow import draws, lockstep, work
from _hvdshim.tensorflow.graphs import HIDDEN_DRAW, MARK, RANDOM, Function
from _hvdshim.tensorflow.partitioner import Partitioner, Scope
from _hvdshim.tensorflow.values import Unpartitionable, Value

# A copy takes as long to make as many steps do. After the first few, a shape must recur to get one.
EAGER_COPIES, MOST_COPIES, CALLS_TO_EARN_ONE = 8, 64, 8


class Copy(NamedTuple):
    function: Any
    partitioner: Partitioner


def batch_of(arguments: Sequence[Any]) -> int:
    """Only a hint. A wrong one costs gathers."""
    return next((int(each.shape[0]) for each in arguments if lockstep.has_data(each) and len(each.shape)), 0)


class Copies:
    """Of one function."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.by_shapes: dict[Any, Copy] = {}
        self.calls: collections.Counter[Any] = collections.Counter()
        inputs = getattr(function.graph, "inputs", None)
        has_one_shape = inputs is not None and all(each.shape.is_fully_defined() for each in inputs)
        self.streams: dict[str, draws.Stream] | None = None if has_one_shape else {}
        self.unshared = (
            set() if has_one_shape else function.contents & {HIDDEN_DRAW, *RANDOM.difference(draws.STATELESS)}
        )

    def make(self, arguments: Sequence[Any], scope: Scope) -> Copy:
        is_divided = scope >= Scope.TENSORS
        partitioner = Partitioner(batch_of(arguments), scope, self.streams)

        examples = list(arguments)

        def partitioned(*given: Any) -> list[Any]:
            for argument, placeholder in zip(examples, given):
                handle_data_util.copy_handle_data(argument, placeholder)
            return [value.whole() for value in partitioner.run(self.function, list(map(Value, given)))]

        specs = [tf.TensorSpec(each.shape if is_divided else None, each.dtype) for each in arguments]
        copy = Copy(tf.function(partitioned, autograph=False).get_concrete_function(*specs), partitioner)
        examples.clear()  # or the copy would keep a batch
        return copy

    def make_best(self, arguments: Sequence[Any], most: Scope) -> Copy:
        lockstep.equalise_variables(arguments)
        problem: Exception | None = None
        for scope in sorted((scope for scope in Scope if scope <= most), reverse=True):
            try:
                return self.make(arguments, scope)
            except (Unpartitionable, ValueError, TypeError, IndexError) as error:
                # Shapes that do not fit end here too. A whole copy then raises TensorFlow's own error.
                problem = error
                c.replica_note(
                    f"{sites.line()} is not partitioned with {scope.name}: {error!r}".encode(errors="replace")
                )
                c.feed_obstacle(
                    f"the graph that {sites.line()} runs cannot be partitioned".encode(errors="replace")
                )
        refuse(f"the graph that {sites.line()} runs cannot be rewritten: {problem!r}")

    def choose(self, arguments: Sequence[Any], ranks: int) -> Copy:
        key: Any = (ranks, *(each._shape_tuple() for each in arguments))
        if self.unshared:
            c.feed_obstacle(
                f"{min(self.unshared)} is in a function that was traced for any size of batch".encode()
            )
            key = None
        elif key not in self.by_shapes:
            has_room = len(self.by_shapes) < MOST_COPIES
            if has_room:
                self.calls[key] += 1
            if len(self.by_shapes) >= EAGER_COPIES and not (
                has_room and self.calls[key] >= CALLS_TO_EARN_ONE
            ):
                c.feed_obstacle(b"the batches have too many shapes; pad them to a few lengths")
                key = None
        if key not in self.by_shapes:
            self.by_shapes[key] = self.make_best(arguments, Scope.LISTS if key else Scope.CONTROL_FLOW)
        return self.by_shapes[key]


_copies: weakref.WeakKeyDictionary[Any, Copies | None] = weakref.WeakKeyDictionary()
_substitutes: dict[bytes, bytes] = {}  # the names of a function that is being called, and of its copy


def copies_of(atomic: Any) -> Copies | None:
    if atomic not in _copies:
        function = Function(atomic.name, atomic._cached_graph)
        _copies[atomic] = Copies(function) if function.is_worth_rewriting() else None
    return _copies[atomic]


def call(original: Any, atomic: Any, *arguments: Any) -> Any:
    copies = copies_of(atomic) if lockstep.may_divide() and tf.executing_eagerly() else None
    if not copies or not all(isinstance(each, tf.__internal__.EagerTensor) for each in arguments):
        return original(atomic, *arguments)
    lockstep.meet()
    c.site_enter(sites.site())
    # Python that the graph calls may run in this thread.
    with job.set_for_now(nested=True), record.stop_recording():
        agreed = lockstep.equalise(arguments)
        copy = copies.choose(agreed, c.shards_ranks())
        if MARK in copies.function.contents:
            tf_gradients.look_at_weights()
        work.note(copy.partitioner.work, copy.partitioner.divided_work, copy.partitioner.batch)
        _substitutes[atomic.name] = copy.function.name
        try:
            outputs = original(atomic, *agreed)
        finally:
            _substitutes.clear()
        if copy.partitioner.hides_state:
            lockstep.equalise_variables(arguments)
    return outputs


def call_by_name(original: Any, runtime: Any, name: bytes, *args: Any) -> Any:
    """All else about the call stays the original's, such as the lines that its errors name."""
    return original(runtime, _substitutes.pop(name, name) if job.is_here() else name, *args)


def install() -> None:
    replace(atomic_function.AtomicFunction, "call_flat", call)
    replace(context.Context, "call_function", call_by_name)
