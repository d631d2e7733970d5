"""TensorFlow under `partition = slice`. The program's tensors are always whole. The work is divided out of
the program's sight: inside a function's graph, or inside one eager operation.

A graph is partitioned after TensorFlow has differentiated it, so gradients need no rules of their own. An
operation without a rule gathers its operands, so a missing rule costs time and never changes a result.
"""
