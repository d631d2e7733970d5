"""Holds resources on Spark: a barrier stage, with one task for each rank."""

from __future__ import annotations

import functools
import os
import sys
import threading
import uuid
from collections.abc import Iterable

from pyspark import BarrierTaskContext, SparkConf, SparkContext

from ._channel import Ticket
from ._errors import JobError
from ._placement import Share, hold
from ._threads import in_background


def _is_local(master: str | None) -> bool:
    return (master or "").partition("[")[0] == "local"


def context() -> SparkContext:
    """The user's, or the one that spark-submit or spark-defaults.conf describes, or else a local one."""
    SparkContext._ensure_initialized()  # until then, SparkConf does not see those
    conf = SparkConf()
    master = conf.get("spark.master") or "local[*]"
    if _is_local(master):
        private = {
            "spark.master": master,
            "spark.driver.host": "127.0.0.1",
            "spark.authenticate": "true",
            "spark.ui.enabled": "false",
        }
        for key, value in private.items():
            conf.setIfMissing(key, value)
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # the one on the path may lack this package
    return SparkContext.getOrCreate(conf)


def _hold_task(ticket: Ticket, _: Iterable[int]) -> list[int]:
    task = BarrierTaskContext.get()
    gpus = task.resources().get("gpu")
    hold(ticket, Share(task.partitionId(), 1, task.cpus(), list(gpus.addresses) if gpus else None))
    return []


class SparkPlacement:
    def __init__(self, tasks: int) -> None:
        self.tasks = tasks
        self._job: threading.Thread | None = None
        self._group = ""
        self._failures: list[Exception] = []

    def reserve(self, timeout: float) -> tuple[str, str]:
        self._context = context()
        if _is_local(self._context.master):
            return "127.0.0.1", "127.0.0.1"
        conf = self._context.getConf()
        host = conf.get("spark.driver.host") or "127.0.0.1"
        return conf.get("spark.driver.bindAddress") or host, host

    def occupy(self, ticket: Ticket) -> None:
        self._group, self._failures = f"hvdshim-{uuid.uuid4()}", []
        self._job = in_background(self._run, ticket, self._group, self._failures)

    def _run(self, ticket: Ticket, group: str, failures: list[Exception]) -> None:
        try:
            self._context.setJobGroup(group, f"hvdshim, {self.tasks} ranks", interruptOnCancel=True)
            stage = self._context.parallelize(range(self.tasks), self.tasks).barrier()
            stage.mapPartitions(functools.partial(_hold_task, ticket)).collect()
        except Exception as error:
            failures.append(error)

    def check(self) -> None:
        if self._failures:
            raise JobError(f"the tasks on Spark could not start: {self._failures[0]}")

    def describe(self) -> str:
        return (
            f"{self.tasks} barrier tasks, which must all run at once. "
            f"Spark ({self._context.master}) has a default parallelism of {self._context.defaultParallelism}"
        )

    def release(self, patience: float) -> None:
        job, self._job = self._job, None
        if job:
            job.join(patience)
            if job.is_alive() and self._context._jsc:
                self._context.cancelJobGroup(self._group)
