"""Runs commands, functions and worker classes on Ray."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ray import cloudpickle

from ._executor import Executor
from ._options import Options
from ._placement import require_positive
from ._ray_placement import RayPlacement

__all__ = ["RayExecutor"]


class RayExecutor(Executor):
    """Give `num_workers`, which are packed on few hosts, or `num_hosts` and `num_workers_per_host`.

    The `options` are mode, config, env, working_dir, network_interface, start_timeout and placement_timeout.
    """

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
        use_current_placement_group: bool = True,
        **options: Any,
    ) -> None:
        if num_workers is not None and num_hosts is None and num_workers_per_host == 1:
            require_positive(num_workers=num_workers)
            tasks = num_workers
        elif num_workers is None and num_hosts is not None:
            require_positive(num_hosts=num_hosts, num_workers_per_host=num_workers_per_host)
            tasks = num_hosts
        else:
            raise ValueError("give either num_workers, or num_hosts and num_workers_per_host")
        if not cpus_per_worker > 0:
            raise ValueError(f"cpus_per_worker must be above 0, not {cpus_per_worker!r}")
        gpus = int(use_gpu) if gpus_per_worker is None else gpus_per_worker
        if gpus or use_gpu:
            require_positive(gpus_per_worker=gpus)
        self.num_workers = tasks * num_workers_per_host
        spread = num_hosts is not None
        borrow = use_current_placement_group and not spread
        placement = RayPlacement(tasks, num_workers_per_host, cpus_per_worker, gpus, spread, borrow)
        super().__init__(placement, cloudpickle, Options(settings=settings, **options))
