"""The launcher's discovery script. It asks the driver which hosts have workers."""

import os

from ._channel import TICKET_VARIABLE, Ticket, dial


def main() -> int:
    channel = dial(Ticket.parse(os.environ[TICKET_VARIABLE]))
    channel.send("discovery")
    lines = channel.receive()
    if lines is None:
        raise SystemExit("the driver has gone")
    print(*lines, sep="\n")
    return 0
