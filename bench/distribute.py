"""`make bench-distribute`: a step on two ranks, against no communication and DDP, stock and preloaded."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import sys
from pathlib import Path

from harness import ROOT, HarnessError, format_seconds, positive, run_main, same_value
from turns import Side, compare, rounds, routed_all, two_cores

BASELINE, LONE, DDP, ROUTED = "no communication", "one half, other core idle", "DDP", "DDP, preloaded"
SLOWER = "the slower of those two"
SHIM, COPYING = "distribute", "distribute, zero_copy off"
SIDES = [BASELINE, LONE, DDP, ROUTED, SHIM, COPYING]


def start(name: str, model: str, build: Path, stack: contextlib.ExitStack) -> Side:
    """One thread on one core for each half of the batch."""
    side, cores = Side(name, 1 if name == LONE else 2, stack), two_cores()
    script = [sys.executable, str(ROOT / "bench/steps.py"), model, str(side.folder)]
    if name in (SHIM, COPYING):
        side.start(
            ["taskset", "-c", ",".join(cores), str(build / "hvdshim"), "distribute", "-np", "2", *script],
            HVDSHIM_ENGINE_ZERO_COPY="off" if name == COPYING else "on",
        )
        return side
    for half in range(len(side.orders)):
        side.start(
            [
                "taskset",
                "-c",
                cores[half],
                *script,
                "--half",
                str(half),
                *["--ddp"] * (name in (DDP, ROUTED)),
            ],
            **({"LD_PRELOAD": str(build / "libhvdshim.so")} if name == ROUTED else {}),
        )
    return side


def end(side: Side) -> None:
    if side.name in (SHIM, COPYING):
        side.end(
            lambda report: (
                report["divided_passes"] == report["backward_passes"] - 1
                and bool(report["gradients_zero_copy"]) == (side.name == SHIM)
            )
        )
    else:
        side.end(routed_all if side.name == ROUTED else None)


def measure(model: str, build: Path, turns: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in (BASELINE, SLOWER, *SIDES)}
    with contextlib.ExitStack() as stack:
        sides = [start(name, model, build, stack) for name in SIDES]
        for counts, order in rounds(sides, turns):
            moved = {}
            for side in order:
                seconds, moved[side.name] = side.take_turn()
                times[side.name] += [statistics.mean(seconds)] * counts
                times[SLOWER] += [max(seconds)] * (counts and side.name == BASELINE)
            if not all(same_value(moved[name], moved[DDP], 1e-2) for name in (ROUTED, SHIM, COPYING)):
                raise HarnessError(f"the weights differ from DDP's; they have moved by {moved}")
        for side in sides:
            end(side)
    return times


def overhead(own: list[float], base: list[float]) -> float:
    return statistics.median(a - b for a, b in zip(own, base))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--turns", type=positive, default=30)
    parser.add_argument("models", nargs="*", default=["mlp", "deep", "transformer"])
    args = parser.parse_args()
    results = {}
    for model in args.models:
        times = results[model] = measure(model, args.build.resolve(), args.turns)
        print(
            f"\n{model}: medians of {args.turns} turns; ratios, with quartiles, to no communication and to"
            " DDP"
        )
        for name, own in times.items():
            print(
                f"{name:26}{format_seconds(statistics.median(own)):>10}  {compare(own, times[BASELINE])}  "
                f"{compare(own, times[DDP])}",
                flush=True,
            )
        ours, stock = (overhead(times[name], times[BASELINE]) * 1e3 for name in (ROUTED, DDP))
        print(
            f"DDP adds {stock:.1f} ms to a step, and {ours:.1f} ms when preloaded: {ours / stock:.2f} of that"
        )
    (args.build / "bench-distribute.json").write_text(
        json.dumps({"schema": 1, "seconds": results}, indent=1) + "\n"
    )


if __name__ == "__main__":
    run_main(main)
