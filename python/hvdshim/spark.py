"""Runs commands, functions and worker classes on Spark."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

from pyspark import cloudpickle

from ._cluster.executor import Executor
from ._cluster.options import AnyPath, Options
from ._cluster.placement import require_positive, require_rising
from ._cluster.spark_placement import SparkElasticPlacement, SparkPlacement, context

__all__ = ["SparkExecutor", "run", "run_command", "run_elastic"]

T = TypeVar("T")


class SparkExecutor(Executor):
    """Each rank has the CPUs and GPUs of one task. `num_proc` defaults to Spark's default parallelism.
    With any of the other named arguments, the job is elastic.

    The `options` are mode, config, settings, env, working_dir, network_interface, start_timeout and
    placement_timeout.
    """

    def __init__(
        self,
        num_proc: int | None = None,
        min_num_proc: int | None = None,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[float] | None = None,
        elastic_timeout: float | None = None,
        **options: Any,
    ) -> None:
        chosen, elastic = Options(**options), (reset_limit, cooldown_range, elastic_timeout)
        require_rising(min_num_proc=min_num_proc, num_proc=num_proc, max_num_proc=max_num_proc)
        first: int = (
            num_proc or min_num_proc or min(context().defaultParallelism, max_num_proc or sys.maxsize)
        )
        require_positive(num_proc=first)
        self.num_workers = first
        if all(value is None for value in (min_num_proc, max_num_proc, *elastic)):
            super().__init__(SparkPlacement(first), cloudpickle, chosen)
            return
        most = max_num_proc or num_proc or max(first, context().defaultParallelism)
        chosen = chosen.elastic(first, min_num_proc or first, most, *elastic)
        super().__init__(SparkElasticPlacement(first, most), cloudpickle, chosen)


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


def run_elastic(
    fn: Callable[..., T],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    **options: Any,
) -> list[T]:
    """As `run`, but always elastic. The results are those of the last attempt."""
    if min_num_proc is None and max_num_proc is None:
        max_num_proc = context().defaultParallelism if num_proc is None else num_proc
    return run(fn, args, kwargs, num_proc, min_num_proc=min_num_proc, max_num_proc=max_num_proc, **options)


def run_command(command: Sequence[AnyPath], num_proc: int | None = None, **options: Any) -> None:
    """Runs a program on every rank of a new job. Raises JobError if it fails."""
    with SparkExecutor(num_proc, **options) as executor:
        executor.run_command(command)
