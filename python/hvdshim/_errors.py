"""The exceptions that an executor raises."""

from __future__ import annotations


class JobError(RuntimeError):
    """A job failed. `status` is the launcher's exit status, if it got as far as having one."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class WorkerError(JobError):
    """One rank raised an exception, or died. If it died, `traceback` is None."""

    # The defaults let it be unpickled, as when the driver is itself a Ray task.
    def __init__(
        self, message: str, rank: int = -1, traceback: str | None = None, status: int | None = None
    ) -> None:
        super().__init__(message, status)
        self.rank = rank
        self.traceback = traceback


class PlacementTimeout(JobError, TimeoutError):
    """The cluster did not grant the resources in time."""
