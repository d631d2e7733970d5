"""Runs `hvdshim run` on the driver's host, and tells its discovery script which hosts there are."""

from __future__ import annotations

import shlex
import signal
from collections.abc import Sequence

from ._agent import Order
from ._channel import Channel
from ._elastic_hosts import ElasticAllocation
from ._hosts import Host
from ._launcher import Launcher
from ._options import Options


class ElasticLauncher(Launcher):
    allocation: ElasticAllocation

    def __init__(self, allocation: ElasticAllocation, options: Options, config: bytes | None) -> None:
        super().__init__(allocation, options, config)
        self._local: Host | None = None  # as it was when the launcher started
        self._hides_gpus = dict.fromkeys(allocation.first.variables, "")
        allocation.hub.services["discovery"] = self._serve_discovery

    def _order(self, command: Sequence[str]) -> Order:
        self._local = next(filter(self.allocation.is_here, self.allocation.hosts), None)
        # After SIGTERM alone, an elastic job would train on to its next checkpoint.
        return super()._order(command)._replace(farewell=signal.SIGHUP)

    def _head_variables(self) -> dict[str, str]:
        return self._local.variables if self._local else self._hides_gpus

    def _host_flags(self) -> dict[str, object]:
        python, entry = self.allocation.head.seat.entry
        return {"--host-discovery-script": shlex.join([python, "-S", entry, "discovery"])}

    def _slots(self, host: Host) -> int:
        """Ranks on the driver's host have the launcher's GPUs, so those must all be ours still."""
        if not host.gpus or not self.allocation.is_here(host):
            return host.slots
        return self._local.slots if self._local and set(self._local.gpus) <= set(host.gpus) else 0

    def _serve_discovery(self, channel: Channel) -> None:
        channel.send(*(f"{host.name}:{self._slots(host)}" for host in self.allocation.hosts))
