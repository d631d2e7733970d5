"""Runs commands, functions and worker classes on Spark."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

from pyspark import cloudpickle

from ._executor import Executor
from ._options import AnyPath, Options
from ._placement import require_positive
from ._spark_placement import SparkPlacement, context

__all__ = ["SparkExecutor", "run", "run_command"]

T = TypeVar("T")


class SparkExecutor(Executor):
    """Each rank has the CPUs and GPUs of one task. `num_proc` defaults to Spark's default parallelism.

    The `options` are mode, config, settings, env, working_dir, network_interface, start_timeout and
    placement_timeout.
    """

    def __init__(self, num_proc: int | None = None, **options: Any) -> None:
        chosen = Options(**options)
        self.num_workers: int = context().defaultParallelism if num_proc is None else num_proc
        require_positive(num_proc=self.num_workers)
        super().__init__(SparkPlacement(self.num_workers), cloudpickle, chosen)


def run(
    fn: Callable[..., T],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    **options: Any,
) -> list[T]:
    """Calls `fn(*args, **kwargs)` on every rank of a new job, and returns the results by rank."""
    with SparkExecutor(num_proc, **options) as executor:
        return executor.run(fn, args, kwargs)


def run_command(command: Sequence[AnyPath], num_proc: int | None = None, **options: Any) -> None:
    """Runs a program on every rank of a new job. Raises JobError if it fails."""
    with SparkExecutor(num_proc, **options) as executor:
        executor.run_command(command)
