"""Holds resources on Spark: a task for each rank, all in one barrier stage, or if elastic in a job each."""

from __future__ import annotations

import functools
import os
import sys
import threading
import uuid
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from pyspark import SparkConf, SparkContext, TaskContext

from .._errors import JobError
from .channel import Credentials
from .elastic_placement import ElasticPlacement
from .placement import Share, hold
from .threads import in_background


def _is_local(master: str | None) -> bool:
    return (master or "").partition("[")[0] == "local"


def context() -> SparkContext:
    """Returns the user's context, or one as spark-submit or spark-defaults.conf describe, or a local one."""
    SparkContext._ensure_initialized()  # until then, SparkConf does not see those settings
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


def _driver_addresses(spark: SparkContext) -> tuple[str, str]:
    if _is_local(spark.master):
        return "127.0.0.1", "127.0.0.1"
    conf = spark.getConf()
    host = conf.get("spark.driver.host") or "127.0.0.1"
    return conf.get("spark.driver.bindAddress") or host, host


def _describe_cluster(spark: SparkContext) -> str:
    return f"Spark ({spark.master}) has a default parallelism of {spark.defaultParallelism}"


def _hold_task(credentials: Credentials, numbers: Iterable[int]) -> list[int]:
    task, (number,) = TaskContext.get(), numbers
    gpus = task.resources().get("gpu")
    hold(credentials, Share(number, 1, task.cpus(), list(gpus.addresses) if gpus else None))
    return []


class SparkPlacement:
    def __init__(self, tasks: int) -> None:
        self.tasks = tasks
        self._job: threading.Thread | None = None
        self._group = ""
        self._failures: list[Exception] = []

    def reserve(self, timeout: float) -> tuple[str, str]:
        self._context = context()
        return _driver_addresses(self._context)

    def occupy(self, credentials: Credentials) -> None:
        self._group, self._failures = f"hvdshim-{uuid.uuid4()}", []
        self._job = in_background(self._run, credentials, self._group, self._failures)

    def _run(self, credentials: Credentials, group: str, failures: list[Exception]) -> None:
        try:
            self._context.setJobGroup(group, f"hvdshim, {self.tasks} ranks", interruptOnCancel=True)
            stage = self._context.parallelize(range(self.tasks), self.tasks).barrier()
            stage.mapPartitions(functools.partial(_hold_task, credentials)).collect()
        except Exception as error:
            failures.append(error)

    def check(self) -> None:
        if self._failures:
            raise JobError(f"the tasks on Spark could not start: {self._failures[0]}")

    def describe(self) -> str:
        return f"{self.tasks} barrier tasks, which must all run at once. {_describe_cluster(self._context)}"

    def release(self, timeout: float) -> None:
        job, self._job = self._job, None
        if job:
            job.join(timeout)
            if job.is_alive() and self._context._jsc:
                self._context.cancelJobGroup(self._group)


class SparkElasticPlacement(ElasticPlacement):
    """Each task is a Spark job of its own, or one that used up spark.task.maxFailures would end them all."""

    def __init__(self, first: int, most: int) -> None:
        super().__init__(first)
        self._most = most

    def reserve(self, timeout: float) -> tuple[str, str]:
        self._context, self._prefix = context(), f"hvdshim-{uuid.uuid4()}-"
        return _driver_addresses(self._context)

    def describe(self) -> str:
        return f"at least {self.tasks} tasks at once. {_describe_cluster(self._context)}"

    def wanted(self) -> int:
        return self._most

    def _ask(self, credentials: Credentials, number: int) -> Future[Any]:
        future: Future[Any] = Future()
        in_background(self._run, credentials, number, future)
        return future

    def _run(self, credentials: Credentials, number: int, future: Future[Any]) -> None:
        try:
            self._context.setJobGroup(f"{self._prefix}{number}", "hvdshim, a worker", interruptOnCancel=True)
            stage = self._context.parallelize([number], 1)
            future.set_result(stage.mapPartitions(functools.partial(_hold_task, credentials)).collect())
        except Exception as error:
            future.set_exception(error)

    def _cancel(self, number: int) -> None:
        if self._context._jsc:
            self._context.cancelJobGroup(f"{self._prefix}{number}")
