"""`make bench-sharded`: what whole-batch tensors cost in a step, and the memory that they save."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import statistics
import sys
from pathlib import Path

from distribute import BASELINE, DDP, SHIM, WHOLE, did_the_work, start
from harness import ROOT, HarnessError, execute, format_seconds, format_table, positive, run_main, same_value
from places import ONE_HOST
from turns import Side, Times, compare, rounds

MODELS = ["mlp", "deep", "transformer", "resnet18", "gpt2", "tiny"]
OTHER = f"{SHIM}, the other build"
MEMORY_RANKS = 4


def measure(model: str, builds: dict[str, Path], turns: int) -> Times:
    times: Times = {name: [] for name in (BASELINE, WHOLE, DDP, *builds)}
    with contextlib.ExitStack() as stack:
        sides = [Side(name, 1 if name == WHOLE else 2, stack) for name in times]
        for side in sides:
            start(side, model, ONE_HOST, Path(sys.executable), builds.get(side.name, builds[SHIM]))
        for counts, order in rounds(sides, turns):
            moved = {}
            for side in order:
                seconds, moved[side.name] = side.take_turn()
                times[side.name] += [statistics.mean(seconds)] * counts
            # DDP's batch norm sees half of the batch, so one process is the judge.
            if not same_value(moved[SHIM], moved[WHOLE], 1e-2):
                raise HarnessError(f"the weights differ from one process's; they have moved by {moved}")
        for side in sides:
            side.end(functools.partial(did_the_work, SHIM, ONE_HOST) if side.name == SHIM else None)
    return times


def describe(results: dict[str, Times]) -> str:
    def row(title: str, name: str, base: str) -> list[str]:
        return [title, *(compare(own[name], own[base]) for own in results.values())]

    names = list(next(iter(results.values())))
    rows = [
        ["", *results],
        [BASELINE, *(format_seconds(statistics.median(own[BASELINE])) for own in results.values())],
        *(row(name, name, BASELINE) for name in names[1:]),
        *(row(f"{SHIM} over {name}", SHIM, name) for name in (DDP, OTHER) if name in names),
    ]
    return format_table(rows)


def measure_memory(build: Path) -> str:
    found = []
    for launcher in ([], [str(build / "hvdshim"), "distribute", "-np", str(MEMORY_RANKS)]):
        done = execute([*launcher, sys.executable, str(ROOT / "bench/activations.py")], dict(os.environ), 600)
        if done.returncode:
            raise HarnessError(f"the script exited with status {done.returncode}\n{done.stderr[-2000:]}")
        peaks = [int(line.split()[-1]) for line in done.stderr.splitlines() if "peak KiB" in line]
        found.append((done.stdout.strip(), max(peaks), len(peaks)))
    (loss, alone, _), (shared_loss, most, ranks) = found
    if ranks != MEMORY_RANKS or not same_value(loss, shared_loss, 1e-4):
        raise HarnessError(f"the ranks did not do the work of one process: {found}")
    return f"Peak memory: {alone >> 10} MiB alone, {most >> 10} MiB on {ranks} ranks ({most / alone:.2f})."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--against", type=Path, help="the build folder of another version")
    parser.add_argument("--turns", type=positive, default=40)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, "memory"], default=[*MODELS, "memory"])
    args = parser.parse_args()
    builds = {SHIM: args.build.resolve(), **({OTHER: args.against.resolve()} if args.against else {})}
    if models := [model for model in args.only if model in MODELS]:
        print(describe({model: measure(model, builds, args.turns) for model in models}), flush=True)
    if "memory" in args.only:
        print(measure_memory(builds[SHIM]))


if __name__ == "__main__":
    run_main(main)
