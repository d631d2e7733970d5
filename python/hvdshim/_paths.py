"""Finds the command and the library that belong to this package. PATH may hold another version's."""

from __future__ import annotations

import csv
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_SITE = _PACKAGE.parent


def command() -> Path:
    """The `hvdshim` command. Raises FileNotFoundError if it is missing."""
    return _find("bin", "hvdshim")


def library() -> Path:
    """`libhvdshim.so`, as for LD_PRELOAD. Raises FileNotFoundError if it is missing."""
    return _find("lib", "libhvdshim.so")


def _find(folder: str, name: str) -> Path:
    checkout = _SITE.parent
    if checkout / "python" == _SITE and (checkout / "Makefile").is_file():
        places, remedy = [checkout / "build" / name], f"run `make` in {checkout}"
    else:
        places, remedy = _installed(folder, name), "install the package again, with pip"
    for place in places:
        if place.is_file():
            return place
    raise FileNotFoundError(f"hvdshim: cannot find {name} at {' or '.join(map(str, places))}; {remedy}")


def _installed(folder: str, name: str) -> list[Path]:
    # `pip install --target` moves bin/ beside the package, leaves RECORD as it was, and drops lib/.
    # That is why the package holds a copy of the library.
    in_target = [_SITE / folder / name, _PACKAGE / name] if folder == "lib" else [_SITE / folder / name]
    if (_SITE / "bin/hvdshim").is_file():
        return in_target
    recorded = [
        (_SITE / row[0]).resolve()
        for record in _SITE.glob("hvdshim-*.dist-info/RECORD")
        for row in csv.reader(record.read_text(encoding="utf-8").splitlines())
        if row and Path(row[0]).name == name
    ]
    # RECORD's paths are relative, and need not spell out the folder.
    return [path for path in recorded if path.parent != _PACKAGE] + in_target
