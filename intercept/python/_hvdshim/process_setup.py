"""Sets up every Python process of a rank, whether it trains or not."""

from __future__ import annotations

from _hvdshim import clock, file_view_hooks, quiet_logs, randomness, registry, stdin, threads, verify
from _hvdshim.native import c


def start(key: int, rank: int) -> None:
    randomness.share_seeds(key)
    clock.install()
    stdin.install()
    threads.install()
    registry.install()
    if c.recorder_is_on():
        verify.install()
    file_view_hooks.install(has_layer=bool(rank or c.recorder_is_on()))
    if rank:
        quiet_logs.install()
