"""Hosts that come and go. The launcher must outlive each, so it runs under an agent of the driver's."""

from __future__ import annotations

import contextlib
import sys
import threading
import time

from ._channel import Channel
from ._crew import Crew
from ._errors import JobError
from ._hosts import Allocation, Host, Link, by_host
from ._placement import Seat, Share, hold
from ._reaper import GRACE_SECONDS
from ._threads import in_background

OWN_SHARE = Share(-1, 0, 0, None)
STRAGGLER_SECONDS = 2


class ElasticAllocation(Allocation):
    def __init__(self, crew: Crew, timeout: float) -> None:
        self._crew = crew
        self._links: list[Link] = []
        self._changing = threading.Lock()
        self._own: Link | None = None
        self._own_failure: Exception | None = None
        super().__init__(crew, timeout)

    @property
    def head(self) -> Link:
        assert self._own
        return self._own

    def is_here(self, host: Host) -> bool:
        return (host.seat.hostname, host.link.address) == (self.head.seat.hostname, self.head.address)

    def release(self) -> None:
        self._crew.stop_asking()
        super().release()
        self._holder.join(3 * GRACE_SECONDS)

    def _gather(self, deadline: float) -> None:
        self._holder = in_background(self._hold_own)
        count, patience = 0, 0.0
        while True:
            if len(self._links) != count:  # each who came just too late would cost a restart
                count, patience = len(self._links), min(deadline, time.monotonic() + STRAGGLER_SECONDS)
            if self._own_failure:
                raise self._own_failure
            if self._own and count >= self._crew.tasks:
                if count >= self._crew.wanted() or time.monotonic() > patience:
                    return
            elif time.monotonic() > deadline:
                raise TimeoutError
            else:
                self._crew.check()
            time.sleep(0.05)

    def _hold_own(self) -> None:
        try:
            hold(self.hub.ticket, OWN_SHARE)
        except (JobError, OSError) as error:
            self._own_failure = error

    def _serve(self, channel: Channel, seat: Seat, address: str) -> None:
        link = Link(channel, seat, address)
        if seat.share == OWN_SHARE:
            self._own = link
            self._depend_on(link, "the launcher's agent on the driver's host was lost")
            return
        self._crew.seated.add(seat.share.number)
        with self._changing:
            self.hosts = by_host([*self._links, link])
            self._links.append(link)
        try:
            link.listen()
        finally:
            with self._changing:
                self._links.remove(link)
                self.hosts = by_host(self._links)
            link.abandon()
        if not self.ended:
            with contextlib.suppress(OSError, ValueError):
                where = f"{seat.hostname} ({address})"
                print(f"hvdshim: a worker on {where} was lost; asking for another", file=sys.stderr)
