"""Standard input, getpass and the debugger. The launcher gives every rank the same input, where it can."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, NoReturn

from _hvdshim import imports
from _hvdshim.native import c, stop
from _hvdshim.sites import OWN_FILES


class MissingInput(io.RawIOBase):
    """An end of file would send this rank another way than rank 0."""

    name = "<stdin>"

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> NoReturn:
        c.input_refuse()
        stop()


class WithoutTerminal:
    """`os` for getpass, which then asks on standard input. Ranks would take turns at /dev/tty's lines."""

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    def open(self, *args: Any) -> NoReturn:
        raise OSError


def share_getpass(getpass: Any) -> None:
    getpass.os = WithoutTerminal()
    if os.environ.get("_HVDSHIM_RANK") != "0":  # its prompt would turn up in the middle of rank 0's output
        ask = getpass.getpass
        getpass.getpass = lambda prompt="", stream=None, **options: ask(prompt, io.StringIO(), **options)


def step_over_adapter(bdb: Any) -> None:
    """The adapter takes other branches on each rank, so the same commands would leave them on other lines."""
    stop_here = bdb.Bdb.stop_here

    def stop_in_program(debugger: Any, frame: Any) -> Any:
        return not frame.f_code.co_filename.startswith(OWN_FILES) and stop_here(debugger, frame)

    bdb.Bdb.stop_here = stop_in_program


def install() -> None:
    imports.after("bdb", step_over_adapter)
    if os.environ.get("_HVDSHIM_INPUT") == "terminal" and os.isatty(0):
        imports.after("getpass", share_getpass)
    if c.input_is_unshared():
        sys.stdin = io.TextIOWrapper(io.BufferedReader(MissingInput()))
