"""The launcher's remote shell. It has the driver pass a command to a host's agent, so no ssh is needed."""

import os
import sys

from ._channel import TICKET_VARIABLE, Ticket, dial

NO_CONNECTION = 255  # as with ssh


def main(*arguments: str) -> int:
    while arguments[0] in ("-p", "-i"):  # the settings may have a port and a key for ssh
        arguments = arguments[2:]
    host, *words = arguments
    channel = dial(Ticket.parse(os.environ[TICKET_VARIABLE]))
    channel.send("shell", host, " ".join(words))
    while message := channel.receive():
        stream, detail = message
        if stream is None:
            return int(detail)
        target = (sys.stdout if stream == 1 else sys.stderr).buffer
        target.write(detail)
        target.flush()
    return NO_CONNECTION
