#!/usr/bin/env python3
"""Times a command of yours, stock against preloaded: bench/compare.py [options] mpirun -np 2 ./train

Lines of its output of the form "time NAME SECONDS" or "memory NAME BYTES" get rows of their own.
"""

import argparse
import re
import shlex
from pathlib import Path

from harness import ROOT, Harness, positive, run_main, write_json


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.MULTILINE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def setting(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(\w+)\.([\w-]+)=(.*)", text)
    if not match:
        raise argparse.ArgumentTypeError("expected SECTION.KEY=VALUE")
    return f"HVDSHIM_{match[1]}_{match[2]}".upper().replace("-", "_"), match[3]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option = parser.add_argument
    option("--runs", type=positive, default=5, help="pairs of runs (5)")
    option("--json", type=Path, help="write every measurement to this file")
    option("--check", type=pattern, metavar="REGEX", help="output that must agree; its group, if it has one")
    option("--tolerance", type=float, default=1e-3, help="relative, for numbers under --check (0.001)")
    option(
        "--set", type=setting, action="append", default=[], metavar="SECTION.KEY=VALUE", help="for the shim"
    )
    option("--timeout", type=positive, default=3600, metavar="SECONDS", help="for each run (3600)")
    option("--library", type=Path, default=ROOT / "build/libhvdshim.so")
    option("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        parser.error("give the command to run")

    harness = Harness(args.library, args.runs, args.timeout, check=args.check, tolerance=args.tolerance)
    result = harness.compare(shlex.join(command), command, dict(args.set))
    print(result.table())
    print("The checked values agree." if args.check else "No values were compared; see --check.")
    if args.json:
        write_json(args.json, comparisons=[result.as_json()])


if __name__ == "__main__":
    run_main(main)
