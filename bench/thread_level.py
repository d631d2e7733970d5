"""What leaving MPI's thread level alone gives and costs: fusion, and the program's own messages."""

from __future__ import annotations

import argparse
import contextlib
import statistics
from pathlib import Path

from harness import HarnessError, format_seconds, format_table, positive, run_main
from peers import PROGRAMS
from places import ONE_HOST, TWO_HOSTS, Place, launchers
from turns import Side, Times, compare, rounds

CASES = {
    "1000x1024": "1,000 nonblocking calls of 1 KiB",
    "1x8": "One nonblocking call of 8 B",
    "4": "One blocking call of 4 B",
    "pingpong": "The program's own 8 B round trip",
}
STOCK, SHIM, RAISED, BASELINE = "stock", "shim", "mpi_threads = on", "baseline"


def measure(library: str, place: Place, build: Path, baseline: Path | None, turns: int) -> dict[str, Times]:
    builds = {STOCK: None, SHIM: build, RAISED: build, **({BASELINE: baseline} if baseline else {})}
    results: dict[str, Times] = {case: {name: [] for name in builds} for case in CASES}
    with contextlib.ExitStack() as stack:
        sides = [Side(name, 2, stack) for name in builds]
        for side, preloaded in zip(sides, builds.values()):
            variables = side.preloading(preloaded) if preloaded else {}
            if side.name == RAISED:
                variables["HVDSHIM_INTERCEPT_MPI_THREADS"] = "on"
            start(side, library, place, build, variables)
        for case, times in results.items():
            for counts, order in rounds(sides, turns):
                for side in order:
                    seconds, right = side.take_turn(case)
                    if right != "True":
                        raise HarnessError(f"{side.name}: a wrong value in {case}")
                    times[side.name] += [max(seconds)] * counts
        for side in sides:
            side.end(None if side.name == STOCK else lambda report: bool(report["routed"]))
    return results


def start(side: Side, library: str, place: Place, build: Path, variables: dict[str, str]) -> None:
    program = [str(build / "bench" / PROGRAMS[library]), "--turns", str(side.folder)]
    side.start(place.job(launchers(build)[library], lambda _: program, variables))


def describe(results: dict[str, Times]) -> str:
    others = [name for name in next(iter(results.values())) if name != STOCK]
    against = [f"{BASELINE} over {SHIM}"] * (BASELINE in others)
    rows = [["", "stock takes", *others, *against]]
    for case, times in results.items():
        ratios = [compare(times[STOCK], times[name]) for name in others]
        ratios += [compare(times[BASELINE], times[SHIM]) for _ in against]
        rows.append([CASES[case], format_seconds(statistics.median(times[STOCK])), *ratios])
    return format_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--baseline", type=Path, help="another version's build folder, as one more side")
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=PROGRAMS, help="these libraries")
    parser.add_argument("--starts", type=positive, default=4, help="of each side (4)")
    parser.add_argument("--turns", type=positive, default=10, help="after each start (10)")
    args = parser.parse_args()
    baseline = args.baseline and args.baseline.resolve()
    print("Times as fast as stock, with quartiles.\n")
    for library in args.only:
        for place in (ONE_HOST, TWO_HOSTS):
            # Where a process's memory happens to lie changes a round trip by several percent.
            runs = [
                measure(library, place, args.build.resolve(), baseline, args.turns)
                for _ in range(args.starts)
            ]
            pooled = {
                case: {name: [time for run in runs for time in run[case][name]] for name in times}
                for case, times in runs[0].items()
            }
            print(f"## {library}, {place.title}\n\n{describe(pooled)}\n", flush=True)


if __name__ == "__main__":
    run_main(main)
