"""Standard input, getpass and the debugger. The launcher gives every rank the same input, where it can."""

from __future__ import annotations

import io
import os
import sys
from typing import Any, NoReturn

from _hvdshim import import_hooks
from _hvdshim.call_sites import OWN_FILES
from _hvdshim.native import c, stop


class MissingInput(io.RawIOBase):
    """Stops the job when it is read. An end of file would make this rank take another branch than rank 0."""

    name = "<stdin>"

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> NoReturn:
        c.input_refuse()
        stop()


class WithoutTerminal:
    """An `os` without /dev/tty, so that getpass reads standard input. Ranks would compete for a terminal."""

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    def open(self, *args: Any) -> NoReturn:
        raise OSError


def share_getpass(getpass: Any) -> None:
    getpass.os = WithoutTerminal()
    if os.environ.get("_HVDSHIM_RANK") != "0":  # the prompt would land inside rank 0's output
        ask = getpass.getpass
        getpass.getpass = lambda prompt="", stream=None, **options: ask(prompt, io.StringIO(), **options)


def step_over_adapter(bdb: Any) -> None:
    """Hides the adapter from pdb. It branches by rank, so stepping would take the ranks apart."""
    stop_here = bdb.Bdb.stop_here

    def stop_in_program(debugger: Any, frame: Any) -> Any:
        return not frame.f_code.co_filename.startswith(OWN_FILES) and stop_here(debugger, frame)

    bdb.Bdb.stop_here = stop_in_program


def install() -> None:
    import_hooks.after("bdb", step_over_adapter)
    if os.environ.get("_HVDSHIM_INPUT") == "terminal" and os.isatty(0):
        import_hooks.after("getpass", share_getpass)
    if c.input_is_unshared():
        sys.stdin = io.TextIOWrapper(io.BufferedReader(MissingInput()))
