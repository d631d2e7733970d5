"""The only socket that a job listens on. It is the driver's, and all other processes call in."""

from __future__ import annotations

import contextlib
import secrets
import socket
import time
from typing import Callable

from ._channel import Channel, Ticket
from ._errors import JobError
from ._threads import in_background


class Hub:
    def __init__(self, bind: str, advertise: str) -> None:
        # A caller's first message names one of these, which serves it in a thread of its own.
        self.services: dict[str, Callable[..., None]] = {}
        try:
            family, *_, address = socket.getaddrinfo(bind.strip("[]"), 0, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            raise JobError(f"the driver cannot listen on {bind}: {error}") from None
        self.ticket = Ticket(advertise.strip("[]"), self._listener.getsockname()[1], secrets.token_hex(32))
        self._channels: set[Channel] = set()
        self._closed = False
        in_background(self._accept)

    def close(self) -> None:
        """Hangs up on everyone, which tells them to end."""
        self._closed = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for channel in self._channels.copy():
            channel.hang_up()

    def _accept(self) -> None:
        with self._listener:
            while not self._closed:
                try:
                    in_background(self._serve, self._listener.accept()[0])
                except OSError:
                    time.sleep(0.05)  # closed, or out of descriptors for now

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            try:
                channel = Channel(connection)
                channel.authenticate(self.ticket.secret, is_driver=True)
            except OSError:
                return
            self._channels.add(channel)
            try:
                greeting = None if self._closed else channel.receive()
                if greeting and (service := self.services.get(greeting[0])):
                    service(channel, *greeting[1:])
            finally:
                self._channels.discard(channel)
                channel.hang_up()
