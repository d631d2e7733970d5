"""tf.GradientTape. Its gradients are true without us. Those for variables end a backward pass, which is where
the ranks add up their parts all at once, and compare their weights."""

from __future__ import annotations

import array
import itertools
import weakref
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from _hvdshim import arrays, rank, tf_bridge, tf_gradients, tf_tape, variables
from _hvdshim.native import FIELDS, Pass, c, ok, ref, refuse
from _hvdshim.randomness import streams
from _hvdshim.state import job, replace
from _hvdshim.tensorflow import lockstep, work
from _hvdshim.tensorflow.graphs import MARK
from _hvdshim.tensorflow.values import Value

_numbers = itertools.count()
_marked: weakref.WeakValueDictionary[bytes, Backward] = weakref.WeakValueDictionary()


class Backward:
    """One call of `gradient`, with the variables that have got one. In a graph it runs many times."""

    def __init__(self, sources: list[Any]) -> None:
        self.sources = sources
        self.shapes = arrays.digest([variables.shapes_of(sources)])

    def add_up(self, parts: dict[int, Any], factor: float) -> dict[int, Any]:
        totals = {index: tf_gradients.scaled(part, factor) for index, part in parts.items()}
        table = array.array("q", bytes(8 * FIELDS * len(self.sources)))
        for index, total in totals.items():
            table[index * FIELDS : (index + 1) * FIELDS] = tf_gradients.entry_for(total)
        tf_gradients.name_after(self.sources)
        ok(c.gradients_begin(len(self.sources), False))
        ok(c.gradients_agree(table.buffer_info()[0], False))
        ok(c.gradients_finish(table.buffer_info()[0]))
        return totals

    def finish(self, gradients: list[Any], is_part: list[bool]) -> list[Any]:
        lockstep.meet()
        plan = Pass(
            model_digest=self.shapes, weights_digest=tf_gradients.take_weights(), divided=work.is_divided
        )
        ok(c.step_backward_sharded(ref(plan), False))
        parts = {index: gradient for index, gradient in enumerate(gradients) if is_part[index]}
        totals = self.add_up(parts, plan.before_sum) if parts else {}
        for total in totals.values() if plan.after_sum != 1 else ():
            total *= total.dtype.type(plan.after_sum)
        whole = {index: gradient for index, gradient in enumerate(gradients) if not is_part[index]}
        for index, total in zip(whole, lockstep.of_rank_0(list(whole.values())) if whole else ()):
            totals[index] = tf_gradients.scaled(total, c.policy.size) if c.policy.sums_ranks else total
        ok(c.step_backward_end(ref(plan)))
        tf_gradients.recent[:] = self.sources
        return [totals[index] for index in range(len(gradients))]


def reduce_in_graph(name: bytes, gradients: list[Value]) -> list[Value]:
    backward = _marked.get(name)
    if backward is None:  # another program has saved this graph
        return gradients
    is_part = [value.is_partial for value in gradients]
    own = [value.tensor if value.is_partial else value.whole() for value in gradients]
    specs = [(tensor.dtype, tensor.shape) for tensor in own]
    return list(
        map(Value, tf_bridge.call(lambda *values: backward.finish(list(values), is_part), own, specs))
    )


def check_unseen(line: str) -> None:
    """For gradients that are taken where the graph is not rewritten."""
    c.feed_obstacle(
        f"{line} trains inside an operation of tf.data, or a tf.switch_case".encode(errors="replace")
    )
    if c.policy.sums_ranks:
        refuse(
            f"{line} trains inside an operation of tf.data or a tf.switch_case, where op = sum cannot follow"
        )


def mark(backward: Backward, gradients: list[Any]) -> list[Any]:
    """The graph stays a plain one, which can be saved and run anywhere."""
    name = f"{streams.key:x}.{next(_numbers)}".encode()
    with record.stop_recording():
        marker = tf.raw_ops.IdentityN(input=gradients)[0].op
    marker._set_attr(MARK, tf.compat.v1.AttrValue(s=name))
    marker.graph.add_to_collection(MARK, backward)
    _marked[name] = backward
    with tf.control_dependencies([marker]):
        return list(map(tf.identity, gradients))


def finish_eagerly(backward: Backward, gradients: list[Any]) -> list[Any]:
    tf_gradients.look_at_weights()
    own = [gradient._numpy() for gradient in gradients]
    factor = c.policy.size if c.policy.sums_ranks else 1
    return [
        gradient
        if total is before
        else tf_bridge.redirect(gradient, tf.constant(total), lambda its: its * factor)
        for gradient, before, total in zip(gradients, own, backward.finish(own, [False] * len(own)))
    ]


def gradient(original: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
    held = list(map(tf_tape.variable_of, tf.nest.flatten(sources)))
    if tf_tape.is_inner() or all(variable is None for variable in held):
        return tf_tape.differentiate(original, tape, target, sources, *args, **kwargs)
    rank.insist_on_main_thread()
    result = tf_tape.differentiate(original, tape, target, sources, *args, **kwargs)
    found = tf.nest.flatten(result)
    places = [at for at, variable in enumerate(held) if variable is not None and found[at] is not None]
    if not (places and tf_bridge.is_live() and len(found) == len(held)) or job.nested:
        return result
    backward = Backward([held[at] for at in places])
    tf_tape.adopt(backward.sources)
    dense = [found[at].values if isinstance(found[at], tf.IndexedSlices) else found[at] for at in places]
    for at, total in zip(places, (finish_eagerly if tf.executing_eagerly() else mark)(backward, dense)):
        own = found[at]
        found[at] = (
            tf.IndexedSlices(total, own.indices, own.dense_shape)
            if isinstance(own, tf.IndexedSlices)
            else total
        )
    return tf.nest.pack_sequence_as(result, found)


def install() -> None:
    replace(tf.GradientTape, "gradient", gradient)
    rank.weight_digests.append(lambda: variables.digest(tf_gradients.recent))
