"""Eager products and convolutions under a tape. The ranks compute parts, and combine them at once."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import core, execute, record

from _hvdshim import call_sites, threads
from _hvdshim.native import c, note_not_sharded, warn_once
from _hvdshim.step_state import job
from _hvdshim.tensorflow.sharded import collectives, replica_sync, rules, work_report
from _hvdshim.tensorflow.sharded.graphs import ASSIGNMENTS
from _hvdshim.tensorflow.sharded.partitioner import first_split, own_lengths
from _hvdshim.tensorflow.sharded.tensor_layouts import cut

_fast_path, _execute = pywrap_tfe.TFE_Py_FastPathExecute, execute.execute
NAMES = {name.encode(): name for name in rules.HEAVY}
BYTES_BEFORE_ADVICE = 2**30

_exchanged = 0


def trains() -> bool:
    """Only training is divided, so that a program may evaluate on one rank alone."""
    return (job.in_backward or record.could_possibly_record()) and replica_sync.may_divide()


def fast_path(runtime: Any, name: str, *args: Any) -> Any:
    """Sends heavy operations to TensorFlow's slow path, which converts the arguments and calls `execute`."""
    if name in ASSIGNMENTS:
        replica_sync.note_assigned(args[1:2])
    elif name in rules.HEAVY and trains():
        raise core._FallbackException(name)
    return _fast_path(runtime, name, *args)


def note_exchange(size: int) -> None:
    global _exchanged
    _exchanged += size
    if _exchanged > BYTES_BEFORE_ADVICE:
        warn_once("an eager step gathers every result, so little or no time is gained; make it a tf.function")


def divide(name: bytes, inputs: list[Any], attrs: Any, ctx: Any) -> list[Any] | None:
    if "CPU" not in inputs[rules.HEAVY[NAMES[name]]].device:
        note_not_sharded("on a GPU, only a step that is a tf.function is divided")
        return None
    if not threads.may_divide():
        return None
    replica_sync.meet()
    c.shards_ranks()
    c.site_enter(site := call_sites.site())
    inputs = replica_sync.make_equal(inputs)
    shapes = [tuple(each.shape) for each in inputs]
    attributes = dict(zip(attrs[::2], attrs[1::2]))
    op = rules.Operation(NAMES[name], attributes.__getitem__, shapes, lambda at: inputs[at].numpy())
    found, amount = first_split(op, 0), sum(map(math.prod, shapes))
    length = next(iter(shapes[rules.HEAVY[op.type]]), 0)
    work_report.note(amount, amount * bool(found), length)
    if not found:
        return None
    sharding, split = found
    own = [
        cut(each, shapes[at], sharding.inputs[at], split) if at in sharding.inputs else each
        for at, each in enumerate(inputs)
    ]
    if sharding.lengths:
        own[sharding.lengths[0]] = own_lengths(op, sharding, split, length)
    part, dim = _execute(name, 1, own, attrs, ctx)[0]._numpy(), sharding.outputs[0]
    note_exchange(part.nbytes)
    if dim == rules.SUM:
        return [tf.constant(collectives.allreduce(part, site))]
    return [tf.constant(collectives.allgather(part, dim, length, split, site))]


def run(op_name: bytes, num_outputs: int, inputs: Any, attrs: Any, ctx: Any, name: Any = None) -> Any:
    is_wanted = op_name in NAMES and trains()
    if is_wanted and all(isinstance(each, tf.__internal__.EagerTensor) for each in inputs):
        with record.stop_recording():
            if outputs := divide(op_name, inputs, attrs, ctx):
                return outputs
    return _execute(op_name, num_outputs, inputs, attrs, ctx, name)


def install() -> None:
    # Every eager operation passes here, so these avoid the cost of the wrappers of `replace`.
    pywrap_tfe.TFE_Py_FastPathExecute = fast_path
    execute.execute = run
