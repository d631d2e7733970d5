"""Messages between the driver and a job's other processes. Nothing is unpickled before both have shown that
they know the job's secret."""

from __future__ import annotations

import contextlib
import hmac
import os
import pickle
import socket
import struct
import threading
from typing import Any, NamedTuple

TICKET_VARIABLE = "_HVDSHIM_TICKET"
HANDSHAKE_SECONDS = 30
_TOKEN_BYTES = 32
_LENGTH = struct.Struct("!Q")


class Ticket(NamedTuple):
    """What a process needs to reach the driver. It travels in pipes and variables, never in arguments."""

    host: str
    port: int
    secret: str

    def text(self) -> str:
        return f"{self.host} {self.port} {self.secret}"

    @classmethod
    def parse(cls, text: str) -> Ticket:
        host, port, secret = text.split()
        return cls(host, int(port), secret)


class Channel:
    """Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._sending = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A host that loses power closes nothing. This notices it in a minute.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self.address: str = connection.getsockname()[0]

    def authenticate(self, secret: str, *, is_driver: bool) -> None:
        def proof(of_driver: bool, first: bytes, second: bytes) -> bytes:
            # With the side in it, a proof cannot be sent back to its author.
            return hmac.digest(secret.encode(), bytes([of_driver]) + first + second, "sha256")

        self._socket.settimeout(HANDSHAKE_SECONDS)
        mine = os.urandom(_TOKEN_BYTES)
        self._socket.sendall(mine)
        theirs = bytes(self._read(_TOKEN_BYTES))
        self._socket.sendall(proof(is_driver, mine, theirs))
        if not hmac.compare_digest(self._read(_TOKEN_BYTES), proof(not is_driver, theirs, mine)):
            raise ConnectionError("the other end does not know the job's secret")
        self._socket.settimeout(None)

    def send(self, *message: Any) -> None:
        """A broken connection is left for the receiving thread to find."""
        data = pickle.dumps(message, protocol=4)
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(_LENGTH.pack(len(data)))
            self._socket.sendall(data)

    def receive(self) -> tuple[Any, ...] | None:
        """None once the other end has gone."""
        try:
            data = self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))
        except OSError:
            return None
        return tuple(pickle.loads(data))

    def hang_up(self) -> None:
        """Wakes both ends' receivers, even if a forked child has the socket too."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            received = self._socket.recv_into(rest)
            if not received:
                raise ConnectionError("the other end closed the connection")
            rest = rest[received:]
        return data


def dial(ticket: Ticket) -> Channel:
    """For the job's own programs: it exits if the driver is out of reach."""
    try:
        channel = Channel(socket.create_connection((ticket.host, ticket.port), HANDSHAKE_SECONDS))
        channel.authenticate(ticket.secret, is_driver=False)
    except OSError as error:
        where = f"{ticket.host}, port {ticket.port}"
        raise SystemExit(
            f"hvdshim: {socket.gethostname()} cannot reach the driver at {where}: {error}"
        ) from None
    return channel
