"""`make bench-observe`: what the stall watch and the timeline add to a `distribute` step on two ranks."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import sys
import time
from pathlib import Path

from harness import ROOT, HarnessError, format_seconds, positive, run_main
from turns import Side, compare, rounds, two_cores

OFF, AGAIN, WATCH, TIMELINE = "neither", "neither, again", "stall watch", "and timeline"


def start(name: str, model: str, build: Path, stack: contextlib.ExitStack) -> Side:
    side = Side(name, 2, stack)
    launcher = ["taskset", "-c", ",".join(two_cores()), str(build / "hvdshim"), "distribute", "-np", "2"]
    side.start(
        [*launcher, sys.executable, str(ROOT / "bench/steps.py"), model, str(side.folder)],
        HVDSHIM_REPORT_FILE="",
        HVDSHIM_STALL_WARN_AFTER="never" if name in (OFF, AGAIN) else "60s",
        HVDSHIM_TIMELINE_FILE=str(side.folder / "timeline.json") if name == TIMELINE else "",
    )
    return side


def watchers(side: Side) -> list[Path]:
    """The watch threads of its ranks."""
    threads = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if bytes(side.folder) in (process / "cmdline").read_bytes():
                threads += [
                    name.parent
                    for name in process.glob("task/*/comm")
                    if name.read_text() == "hvdshim-watch\n"
                ]
    return threads


def processor_seconds(threads: list[Path]) -> float:
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def measure(model: str, build: Path, turns: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        sides = [start(name, model, build, stack) for name in (OFF, WATCH, TIMELINE, AGAIN)]
        if len({side.take_turn()[1] for side in sides}) != 1:
            raise HarnessError("the weights differ")
        threads = {side.name: watchers(side) for side in sides}
        if [len(own) for own in threads.values()] != [0, 2, 2, 0]:
            raise HarnessError(f"the watch does not run where it should: {threads}")
        times: dict[str, list[float]] = {side.name: [] for side in sides}
        used, spent = dict.fromkeys(times, 0.0), dict.fromkeys(times, 0.0)
        for counts, order in rounds(sides, turns):
            values = set()
            for side in order:
                begin, before = time.perf_counter(), processor_seconds(threads[side.name])
                seconds, value = side.take_turn()
                used[side.name] += processor_seconds(threads[side.name]) - before
                spent[side.name] += 2 * (time.perf_counter() - begin)
                times[side.name] += [statistics.mean(seconds)] * counts
                values.add(value)
            if len(values) != 1:
                raise HarnessError(f"the weights differ: {values}")
        for side in sides:
            side.end()
        events = len(json.loads((sides[2].folder / "timeline.json").read_text()))
    print(
        f"\n{model}: medians of {turns} turns, ratios with quartiles, and the watch thread's share of a core"
    )
    for name, own in times.items():
        step, share = format_seconds(statistics.median(own)), 100 * used[name] / spent[name]
        print(f"{name:16}{step:>10}  {compare(own, times[OFF], 3)}  {share:.2f}%", flush=True)
    print(f"The timeline has {events} events.")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--turns", type=positive, default=80)
    parser.add_argument("models", nargs="*", default=["deep", "transformer"])
    args = parser.parse_args()
    results = {model: measure(model, args.build.resolve(), args.turns) for model in args.models}
    (args.build / "bench-observe.json").write_text(
        json.dumps({"schema": 1, "seconds": results}, indent=1) + "\n"
    )


if __name__ == "__main__":
    run_main(main)
