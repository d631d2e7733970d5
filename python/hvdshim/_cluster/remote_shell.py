"""The launcher's remote shell. It has the driver pass a command to a host's agent, so no ssh is needed."""

import os
import sys

from .channel import CREDENTIALS_VARIABLE, Credentials, connect

NO_CONNECTION = 255  # as with ssh


def main(*arguments: str) -> int:
    while arguments[0] in ("-p", "-i"):  # the settings may have a port and a key for ssh
        arguments = arguments[2:]
    host, *args = arguments
    channel = connect(Credentials.parse(os.environ[CREDENTIALS_VARIABLE]))
    channel.send("remote_shell", host, " ".join(args))
    while message := channel.receive():
        stream, detail = message
        if stream is None:
            return int(detail)
        target = (sys.stdout if stream == 1 else sys.stderr).buffer
        target.write(detail)
        target.flush()
    return NO_CONNECTION
