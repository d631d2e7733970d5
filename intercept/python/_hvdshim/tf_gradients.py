"""One backward pass of TensorFlow at run time: its weight, and the sum of its gradients."""

from __future__ import annotations

import array
from typing import Any

import numpy as np
import tensorflow as tf

from _hvdshim import arrays, tf_data, variables
from _hvdshim.native import DUE_WEIGHTS, FIELDS, RESEED, Input, Pass, c, name_gradients, ok, ref, refuse
from _hvdshim.randomness import streams
from _hvdshim.state import job

recent: list[Any] = []  # the variables of the last pass
_weights: list[int] = []  # their digest, for the next pass to compare
_named: list[int] = []


def look_at_weights() -> None:
    """Not while a graph runs: its weight decay need not wait for the gradients."""
    if not _weights and c.step_due() & DUE_WEIGHTS:
        _weights.append(variables.digest(recent))


def take_weights() -> int:
    return _weights.pop() if _weights else 0


def entry_for(gradient: Any) -> array.array[int]:
    return array.array("q", (arrays.address(gradient), gradient.size, arrays.type_of(gradient.dtype)))


def scaled(values: Any, factor: float) -> Any:
    """A copy to sum in. TensorFlow may have other uses for the original."""
    copy = arrays.empty(values.shape, values.dtype)
    if factor in (0, 1):
        copy[...] = values if factor else 0
    else:
        np.multiply(values, factor, out=copy, casting="unsafe")
    return copy


def name_after(sources: list[Any]) -> None:
    """The numbers of gradients hold for one call of a tape."""
    if (ids := list(map(id, sources))) != _named:
        _named[:] = ids
        name_gradients(
            0, [str(getattr(source, "path", None) or getattr(source, "name", "")) for source in sources]
        )


class Backward:
    """One call of `gradient`. In a graph it runs many times."""

    def __init__(self, sources: list[Any], from_scalar: bool, stale: bool) -> None:
        self.sources, self.from_scalar = sources, from_scalar
        self.stale = stale  # only rank 0 had the right weights in the forward pass
        self.traced_whole = not job.divided
        self.shapes = arrays.digest([variables.shapes_of(sources)])
        self.is_eager = tf.executing_eagerly()
        self.plan = Pass()

    def begin(self, loss: Any) -> list[float]:
        if self.traced_whole and job.divided and c.policy.partition < RESEED:
            refuse(
                "a step that was traced for whole batches runs on a slice, which cannot be followed; call "
                "the tf.function itself, not one of its concrete functions"
            )
        ok(c.replica_join())
        if not job.fitting:
            ok(
                c.step_forward(
                    ref(job.batch), ref(Input(True, job.batch.count, digest=arrays.digest([loss])))
                )
            )
        if self.is_eager:
            look_at_weights()
        self.plan = Pass(0, self.shapes, take_weights(), 0, self.from_scalar, float(loss))
        ok(c.step_derive(ref(self.plan)))
        return [self.plan.root]

    def factor(self) -> float:
        plan = self.plan
        if plan.divided and not (self.stale and c.policy.partition >= RESEED):
            return float(plan.before_sum)
        # One rank's gradient of a whole batch is exactly that of one process, sparse ones too.
        return 0.0 if c.policy.rank else float(plan.before_sum / plan.share)

    def add_up_sparse(self, own: Any, source: Any, factor: float) -> tuple[Any, Any]:
        if own is None or not factor:
            own = np.zeros((0, *source.shape[1:]), source.dtype.as_numpy_dtype), np.zeros(0, np.int64)
        values, indices = scaled(own[0], factor), own[1].astype(np.int64)
        # Rows that do not depend on the samples, such as those for positions, occur once in one process too.
        if arrays.are_alike(indices) and len(np.unique(indices)) == len(indices):
            return arrays.add_up(values), indices
        return arrays.gather(values)[0], arrays.gather(indices)[0]

    def add_up(self, gradients: list[Any]) -> list[Any]:
        """Each is an array, a pair of values and indices, or None."""
        factor, table = self.factor(), array.array("q", bytes(8 * FIELDS * len(gradients)))
        totals = list(gradients)
        for index, own in enumerate(gradients):
            if isinstance(own, tuple):
                table[index * FIELDS + 2] = arrays.SPARSE
            elif own is not None:
                totals[index] = scaled(own, factor)
                table[index * FIELDS : (index + 1) * FIELDS] = entry_for(totals[index])
        address = table.buffer_info()[0]
        name_after(self.sources)
        ok(c.gradients_begin(len(gradients), False))
        wanting = ok(c.gradients_agree(address, False))
        sparse = self.supply(table, totals, factor) if wanting else []
        ok(c.gradients_finish(address))
        for index in sparse:
            totals[index] = self.add_up_sparse(gradients[index], self.sources[index], factor)
        for total in totals if self.plan.after_sum != 1 else ():
            if total is not None:
                values = total[0] if isinstance(total, tuple) else total
                np.multiply(values, self.plan.after_sum, out=values, casting="unsafe")
        return totals

    def supply(self, table: array.array[int], totals: list[Any], factor: float) -> list[int]:
        """Makes what only other ranks have. Returns the gradients that are sparse everywhere."""
        sparse = []
        for index, source in enumerate(self.sources):
            data, count, kind = table[index * FIELDS : (index + 1) * FIELDS]
            if kind == arrays.SPARSE:
                sparse.append(index)
            elif count and not data:
                own, totals[index] = totals[index], np.zeros(source.shape, source.dtype.as_numpy_dtype)
                if own is not None:
                    np.add.at(totals[index], own[1], scaled(own[0], factor))
                table[index * FIELDS] = arrays.address(totals[index])
        return sparse

    def finish(self, gradients: list[Any]) -> list[Any]:
        totals = gradients if c.policy.adasum else self.add_up(gradients)
        tf_data.loop.note_pass()
        ok(c.step_backward_end(ref(self.plan)))
        recent[:] = [source for source, total in zip(self.sources, totals) if total is not None]
        self.stale = False
        job.divided_passes += self.plan.divided
        if c.policy.partition == RESEED:
            streams.enter_own()
        return totals
