"""Copies a function's operations into the default graph, so that this rank computes only its part."""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from _hvdshim import sites, tf_bridge
from _hvdshim.tensorflow import control_flow, draws, lists, lockstep, rules, tape
from _hvdshim.tensorflow.collectives import Split, split_for, with_length
from _hvdshim.tensorflow.graphs import CHECKS, MARK, SOURCES, Function, Node, value_of
from _hvdshim.tensorflow.rules import HEAVY, SUM, Operation, Sharding
from _hvdshim.tensorflow.values import Layout, Value, known_shape

MOST_CONSTANTS = 64  # elements; only shapes and axes matter
STALE_ATTRIBUTES = ("_output_shapes", "_class", "_handle_shapes", "_handle_dtypes")
IDENTITIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
ADDITIONS = ("Add", "AddV2", "AddN", "Sub")
LINEAR = ("Reshape", "Transpose", "ExpandDims", "Squeeze", "Sum", "Neg")  # in their first input
SHAPE_ARITHMETIC = (
    "BroadcastGradientArgs",
    "DynamicStitch",
    "ListDiff",
)  # their results' lengths are not inferred


def copy_operation(node: Node, inputs: Sequence[Any]) -> Any:
    attributes = {name: value for name, value in node.proto.attr.items() if name not in STALE_ATTRIBUTES}
    graph = tf.compat.v1.get_default_graph()
    with graph.device(node.proto.device or None):
        return graph._create_op_internal(node.type, list(inputs), name=node.name, attrs=attributes)


def copy_node(node: Node, inputs: Sequence[Any]) -> list[Any]:
    return list(copy_operation(node, inputs).outputs)


def joined(operations: list[Any]) -> list[Any]:
    """At most one, which ends after all of these."""
    distinct = list(dict.fromkeys(operations))
    return [tf.group(distinct)] if len(distinct) > 1 else distinct


def array_of(value: Value) -> Any:
    layout = value.layout
    if layout.constant is None:
        return None
    return np.array(layout.constant, value.tensor.dtype.as_numpy_dtype).reshape(layout.shape)


def is_small(tensor: Any) -> bool:
    shape = known_shape(tensor)
    return shape is not None and math.prod(shape) <= MOST_CONSTANTS


def is_index(tensor: Any) -> bool:
    return tensor.dtype in (tf.int32, tf.int64, tf.bool)


def fold(node: Node, inputs: list[Value], outputs: list[Any]) -> list[Value] | None:
    """Computes with constants now. That is how the rules learn shapes and axes."""
    if node.signature.is_stateful or len(node.contents) > 1 or not outputs or not all(map(is_index, outputs)):
        return None
    if any(value.layout.constant is None for value in inputs):
        return None
    if node.type not in SHAPE_ARITHMETIC and not all(map(is_small, outputs)):
        return None
    if node.type == "Const":
        results = [tf.make_ndarray(node.attr("value"))]
    else:
        public = [(name, value_of(value)) for name, value in node.proto.attr.items() if name[0] != "_"]
        flat = tuple(item for pair in public for item in pair)
        with context.eager_mode():
            given = [tf.constant(array_of(value)) for value in inputs]
            try:
                found = execute.quick_execute(node.type, len(outputs), given, flat, context.context())
            except (tf.errors.OpError, TypeError):  # the graph raises it, if it comes this way
                return None
            results = [tensor.numpy() for tensor in found]
    return [Value.of_constant(result, tensor.dtype) for result, tensor in zip(results, outputs)]


def measure(node: Node, inputs: list[Value]) -> list[Value] | None:
    """The program is told the shape of the whole tensor."""
    shapes: list[Any] = [value.layout.shape for value in inputs]
    if node.type not in ("Shape", "ShapeN", "Size", "Rank") or None in shapes:
        return None
    if node.type == "Rank":
        return [Value.of_constant(len(shapes[0]), tf.int32)]
    dtype = tf.as_dtype(node.attr("out_type"))
    return [Value.of_constant(math.prod(shape) if node.type == "Size" else shape, dtype) for shape in shapes]


def is_identity(node: Node, inputs: list[Value]) -> bool:
    if node.type == "EnsureShape" and inputs[0].layout.shape is not None:
        return bool(tf.TensorShape(node.attr("shape")).is_compatible_with(inputs[0].layout.shape))
    return node.type in IDENTITIES


def stay_partial(node: Node, inputs: list[Value]) -> list[Value] | None:
    """Parts of a gradient are put together before the ranks add them up, all at once."""
    partial = [value.is_partial for value in inputs]
    if not any(partial) or any(value.layout.has_rows for value in inputs):
        return None
    is_float_cast = node.type == "Cast" and all(
        tf.as_dtype(node.attr(end)).is_floating for end in ("SrcT", "DstT")
    )
    if node.type in ADDITIONS and len({value.layout.shape for value in inputs}) == 1:
        (made,) = copy_node(node, [value.part() for value in inputs])
    elif (node.type in LINEAR or is_float_cast) and not any(partial[1:]):
        (made,) = copy_node(node, [value.tensor if value.is_partial else value.whole() for value in inputs])
    else:
        return None
    return [Value(made, Layout(known_shape(made), SUM), node.line)]


def own_lengths(op: Operation, sharding: Sharding, split: Split, length: int) -> Any:
    """The input that holds a shape, with this rank's length in it."""
    assert sharding.lengths
    index, place = sharding.lengths
    shape = np.array(op.constant(index))
    shape[place] = split.span(sharding.whole or length)[1]
    return tf.constant(shape)


class Scope(enum.IntEnum):
    """How far a copy goes. Each includes those before it."""

    GRADIENTS = 0  # it is whole, but the ranks compare what it reads and the gradients that it takes
    CONTROL_FLOW = 1  # they do so inside loops and branches too
    TENSORS = 2  # tensors are sharded
    LISTS = 3  # and stay so in lists


class Partitioner:
    def __init__(self, batch: int, scope: Scope, streams: dict[str, draws.Stream] | None) -> None:
        self.batch, self.scope = batch, scope
        self.streams = streams  # of random operations, by their paths; None if this is the only copy
        self.path = ""
        self.effects: list[Any] = []  # the new operations that do more than compute
        self.work = self.divided_work = 0
        self.hides_state = False  # an operation that is copied whole may change variables by its own data

    def run(self, function: Function, arguments: Sequence[Value], name: str = "") -> list[Value]:
        outer, self.path = self.path, f"{self.path}/{name}"
        values = dict(zip(function.inputs, arguments))
        ends: dict[str, list[Any]] = {}  # by node, the new operations after which it has run
        debts: dict[str, list[Any]] = {}  # by tensor, those that its users must wait for, though it does not
        for node in function.nodes:
            inputs = [values[name] for name in node.inputs]
            if MARK in node.proto.attr:
                inputs = tape.reduce_in_graph(node.attr(MARK), inputs)
                values.update(zip(node.inputs, inputs))
            waits = [op for name in node.follows for op in ends.get(name, ())]
            waits = joined(waits + [op for name in node.inputs for op in debts.get(name, ())])
            first_effect = len(self.effects)
            with tf.control_dependencies(waits):
                outputs = self.translate(node, inputs)
            values.update(zip(node.outputs(), outputs))
            graph = tf.compat.v1.get_default_graph()
            done = joined(waits + [op for op in self.effects[first_effect:] if op.graph is graph])
            if node.name in function.awaited:
                ends[node.name] = done + [value.tensor.op for value in outputs]
            if (
                node.is_inlined
                or is_identity(node, inputs)
                or any(value.layout.constant for value in outputs)
            ):
                debts.update(dict.fromkeys(node.outputs(), done))
        self.path = outer
        return [values[name] for name in function.outputs]

    def translate(self, node: Node, inputs: list[Value]) -> list[Value]:
        if node.type == "NoOp" or is_identity(node, inputs):
            return inputs
        if node.is_inlined:
            return self.run(node.callee("f"), inputs, node.name)
        attempts: list[Callable[[Node, list[Value]], list[Value] | None]] = [
            measure,
            lambda *given: control_flow.translate(self, *given) if self.scope >= Scope.CONTROL_FLOW else None,
            lambda *given: lists.translate(copy_node, *given) if self.scope >= Scope.LISTS else None,
            self.keep_sharded,
            stay_partial,
            self.begin_sharding,
        ]
        for attempt in attempts:
            if (outputs := attempt(node, inputs)) is not None:
                return outputs
        return self.run_whole(node, inputs)

    def describe(self, node: Node, inputs: list[Value]) -> Operation | None:
        if node.type not in rules.RULES or any(
            value.tensor.dtype in (tf.string, tf.variant) for value in inputs
        ):
            return None
        shapes = [value.layout.shape for value in inputs]
        return Operation(node.type, node.attr, shapes, lambda index: array_of(inputs[index]))

    def keep_sharded(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        sharded = [(at, value.layout) for at, value in enumerate(inputs) if value.layout.has_rows]
        op = self.describe(node, inputs) if sharded else None
        for index, (_, dim, split, *_) in sorted(sharded, key=lambda pair: -math.prod(pair[1].shape or ())):
            if op and dim is not None and split and (sharding := rules.find(op, index, dim, split.samples)):
                return self.run_sharded(node, op, inputs, sharding, split)
        return None

    def begin_sharding(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        if self.scope < Scope.TENSORS:
            return None
        if node.type not in HEAVY:
            return draws.draw_rows(node, inputs, self.batch)
        op = self.describe(node, inputs)
        found = op and first_split(op, self.batch)
        return self.run_sharded(node, op, inputs, *found) if op and found else None

    def run_sharded(
        self, node: Node, op: Operation, inputs: list[Value], sharding: Sharding, split: Split
    ) -> list[Value] | None:
        index, dim = next(iter(sharding.inputs.items()))
        length = op.shapes[index][dim]
        own = [
            value.rows(sharding.inputs[at], split) if at in sharding.inputs else value.whole(node.line)
            for at, value in enumerate(inputs)
        ]
        if sharding.lengths:
            own[sharding.lengths[0]] = own_lengths(op, sharding, split, length)
        made = copy_node(node, own)
        shapes: list[Any] = list(map(known_shape, made))
        if None in shapes or (sharding.is_mean and made[0].dtype.is_integer):
            return None
        if sharding.is_mean:
            made[0] *= split.span(length)[1] / length
        self.count(node, inputs, divided=True)
        layouts = [
            Layout(shape, SUM)
            if at == SUM
            else Layout(with_length(shape, at, sharding.whole or length), at, split)
            for shape, at in zip(shapes, sharding.outputs)
        ]
        return [Value(tensor, layout, node.line) for tensor, layout in zip(made, layouts)]

    def run_whole(self, node: Node, inputs: list[Value]) -> list[Value]:
        given = [value.whole(node.line) for value in inputs]
        self.count(node, inputs, divided=False)
        if MARK in node.contents:
            tape.check_unseen(node.line())
        reads_outside = not node.contents.isdisjoint(SOURCES)
        self.hides_state |= MARK in node.contents or (reads_outside and len(node.contents) > 1)
        if node.type in draws.STATELESS and self.streams is not None:
            made = draws.draw_stateful(node, given, self.streams, f"{self.path}/{node.name}")
        else:
            # The program may catch a failed check, or the end of its data. All ranks must fail at one point.
            may_fail = reads_outside or not node.contents.isdisjoint(CHECKS)
            make = functools.partial(copy_operation, node, given)
            operation = tf_bridge.in_order(make)[0] if may_fail else make()
            made = list(operation.outputs)
            if node.signature.is_stateful or not made:
                self.effects.append(operation)
        if reads_outside:
            made = lockstep.equalise_in_graph(made, sites.number(node.line()))
        return fold(node, inputs, made) or [Value(tensor) for tensor in made]

    def count(self, node: Node, inputs: list[Value], divided: bool) -> None:
        """The values that go into a product or a convolution stand for its work."""
        if not node.contents.isdisjoint(HEAVY):
            work = sum(math.prod(value.layout.shape or (self.batch or 1,)) for value in inputs)
            self.work += work
            self.divided_work += work * divided


def first_split(op: Operation, batch: int) -> tuple[Sharding, Split] | None:
    """For a heavy operation on whole tensors. The samples are most likely in its input's first dimension."""
    index = HEAVY[op.type]
    shape = op.shapes[index]
    split = split_for(shape[0], batch) if shape and math.prod(shape) else None
    sharding = split and rules.find(op, index, 0, split.samples)
    return (sharding, split) if split and sharding else None
