"""TensorFlow under `partition = slice`. The program's tensors are always whole, and the work is divided where
it cannot see: inside a function's graph, or inside one eager operation.

A graph is partitioned after TensorFlow has differentiated it, so gradients need no rules of their own. An
operation without a rule gathers its operands, so a missing rule costs time and never changes a result.
"""

from __future__ import annotations


def install() -> None:
    from _hvdshim.tensorflow import draws, eager, functions, lockstep, tape

    for part in (lockstep, draws, functions, eager, tape):
        part.install()
