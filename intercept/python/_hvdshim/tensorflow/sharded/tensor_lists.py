"""TensorLists, in which loops keep their inputs, their outputs and what their gradients need. A list of
sharded tensors holds this rank's rows of each."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from _hvdshim.tensorflow.sharded.graphs import Node
from _hvdshim.tensorflow.sharded.rules import SUM
from _hvdshim.tensorflow.sharded.tensor_layouts import EMPTY, Layout, Unpartitionable, Value


def list_of(tensor: Any, element: Any, dtype: Any, length: int | None) -> Value:
    return Value(tensor, Layout((), element=element, dtype=dtype, length=length))


def join(first: Layout, second: Layout) -> Layout:
    """A layout to which both layouts can be converted."""
    if first.element is not None and second.element is not None:
        elements = [its for its in (first.element, second.element) if its is not EMPTY] or [EMPTY]
        return first._replace(
            element=join(*elements) if len(elements) > 1 else elements[0],
            length=first.length if first.length == second.length else None,
        )
    if first.shape != second.shape or first.shape is None:
        return Layout()
    if first.dim is None and second.dim is None:
        return first if first == second else Layout(first.shape)
    return first if first.has_rows or second.dim is None else second


def covers(wanted: Any, given: Any) -> bool:
    """Whether a list whose elements are laid out as `given` can pass for one of `wanted`."""
    if wanted is None:
        return not holds_rows(given)
    if given is EMPTY:
        return not holds_rows(wanted)
    return (
        given is not None
        and wanted is not EMPTY
        and wanted[1:3] == given[1:3]
        and is_true_of(wanted, given)
        and covers(wanted.element, given.element)
    )


def is_true_of(wanted: Layout, given: Layout) -> bool:
    facts = ("shape", "constant", "length")
    return all(getattr(wanted, name) in (None, getattr(given, name)) for name in facts)


def holds_rows(element: Any) -> bool:
    return Layout(element=element).holds_rows


def conform(value: Value, layout: Layout) -> Any:
    """Converts `value` to `layout`, and returns the tensor."""
    given = value.layout
    if not is_true_of(layout, given):
        raise Unpartitionable
    if layout.element is None:
        if layout.split and layout.dim is not None:
            return value.rows(layout.dim, layout.split)
        return value.part() if layout.dim == SUM else value.whole()
    if given.element is EMPTY and layout.holds_rows:
        length = tf.raw_ops.TensorListLength(input_handle=value.tensor)
        return tf.raw_ops.TensorListReserve(
            element_shape=own_shape(layout.element), num_elements=length, element_dtype=given.dtype
        )
    if covers(layout.element, given.element):
        return value.tensor
    return convert(value, layout.element)


def convert(value: Value, element: Any) -> Any:
    """Converts a list's elements to another layout, by stacking them into one tensor."""
    given = value.layout
    if given.length is None or not isinstance(given.element, Layout) or element is EMPTY:
        raise Unpartitionable
    if element.shape is None or element.shape != given.element.shape or element.constant or element.element:
        raise Unpartitionable
    stacked = tf.raw_ops.TensorListStack(
        input_handle=value.tensor, element_shape=own_shape(given.element), element_dtype=given.dtype
    )
    source = Value(stacked, as_stack(given.element, given.length), value.line)
    wanted = conform(source, as_stack(element, given.length))
    return tf.raw_ops.TensorListFromTensor(tensor=wanted, element_shape=own_shape(element))


def as_stack(element: Any, count: int) -> Layout:
    return Layout((count, *element.shape), None if element.dim is None else element.dim + 1, element.split)


def own_shape(element: Layout) -> Any:
    return tf.constant(element.own_shape(), tf.int32)


def from_tensor(node: Node, inputs: list[Value]) -> list[Value]:
    stacked, declared = inputs
    shape, dim, split = stacked.layout[:3]
    if shape and dim and split:
        element, given = Layout(shape[1:], dim - 1, split), stacked.tensor
        lengths = tf.cast(own_shape(element), declared.tensor.dtype)
    else:
        element, given, lengths = Layout(shape and shape[1:]), stacked.whole(node.line), declared.whole()
    return [list_of(node.apply([given, lengths])[0], element, given.dtype, shape[0] if shape else None)]


def write(node: Node, inputs: list[Value]) -> list[Value]:
    target, *index, item = inputs
    element = item.layout if item.layout.dim != SUM else Layout(item.layout.shape)
    if index or target.layout.length:  # elements that are not set read as zeros
        element = element._replace(constant=None)
    held = target.layout.element
    if held is not EMPTY and not target.is_tentative:
        wanted = Layout(element.shape) if element.has_rows else element
        element = held if held.has_rows else join(held, wanted)
    grows = not index or node.attr("resize_if_index_out_of_bounds")
    result = target.layout._replace(element=element, length=None if grows else target.layout.length)
    if target.is_tentative:  # a trial graph never runs, but its shapes must fit
        target = list_of(target.tensor, EMPTY, result.dtype, result.length)
    given = [conform(target, result), *(value.whole() for value in index), conform(item, element)]
    return [Value(node.apply(given)[0], result)]


def read(node: Node, inputs: list[Value]) -> list[Value]:
    source, *others = inputs
    element = source.layout.element
    given = [source.tensor, *(value.whole() for value in others)]
    if element is not EMPTY and element.has_rows:
        given[-1] = own_shape(element)
    *rest, item = node.apply(given)
    shorter = [Value(tensor, source.layout._replace(length=None)) for tensor in rest]
    return [*shorter, Value(item, None if element in (EMPTY, Layout()) else element, node.line)]


def stack(node: Node, inputs: list[Value]) -> list[Value] | None:
    source = inputs[0]
    element = source.layout.element
    if element is EMPTY or element.shape is None or element.element is not None:
        return None
    (stacked,) = node.apply([source.tensor, own_shape(element)])
    count = node.attr("num_elements") if node.attr("num_elements") >= 0 else source.layout.length
    if count is None and not element.has_rows:
        return [Value(stacked)]
    if count is None:
        raise Unpartitionable
    return [Value(stacked, as_stack(element, count), node.line)]


def add(node: Node, inputs: list[Value]) -> list[Value]:
    layout = inputs[0].layout
    for value in inputs:
        layout = join(layout, value.layout)
    if layout.element is not EMPTY and layout.element is not None:
        layout = layout._replace(element=layout.element._replace(constant=None))
    return [Value(node.apply([conform(value, layout) for value in inputs])[0], layout)]


def translate(node: Node, inputs: list[Value]) -> list[Value] | None:
    kind = node.type
    if kind in ("EmptyTensorList", "TensorListReserve"):
        (made,) = node.apply([value.whole() for value in inputs])
        given = inputs[1].layout.constant if kind == "TensorListReserve" else None
        return [list_of(made, EMPTY, tf.as_dtype(node.attr("element_dtype")), given[0] if given else None)]
    if kind == "TensorListFromTensor":
        return from_tensor(node, inputs)
    if not inputs or inputs[0].layout.element is None:
        return None
    if kind in ("TensorListSetItem", "TensorListPushBack"):
        return write(node, inputs)
    if kind in ("TensorListGetItem", "TensorListPopBack"):
        return read(node, inputs)
    if kind == "TensorListStack":
        return stack(node, inputs)
    if kind in ("AddN", "ZerosLike"):
        return add(node, inputs)
    if kind == "TensorListLength":
        length = inputs[0].layout.length
        if length is None:
            return [Value(node.apply([inputs[0].tensor])[0])]
        return [Value.of_constant(length, tf.int32)]
    if kind == "TensorListElementShape" and inputs[0].layout.holds_rows:
        return [Value.of_constant(inputs[0].layout.element.shape, tf.as_dtype(node.attr("shape_type")))]
    return None
