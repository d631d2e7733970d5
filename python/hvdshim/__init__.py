"""Runs hvdshim jobs from Python. `hvdshim.ray` and `hvdshim.spark` each need their own framework."""

from ._errors import JobError, PlacementTimeout, WorkerError
from ._paths import command, library

__all__ = ["JobError", "PlacementTimeout", "WorkerError", "command", "library"]
