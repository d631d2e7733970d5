"""`make bench-gpu`: the kernels against a copy, NCCL routed against stock, and `distribute` against DDP."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
from pathlib import Path

from harness import LOCAL_NCCL, ON_ONE_GPU, ROOT, HarnessError, format_seconds, positive, run_main, same_value
from turns import Side, compare, rounds

PARTS = ["kernels", "nccl", "mlp", "deep", "transformer"]
ROUTE = {"HVDSHIM_INTERCEPT_NCCL": "route"}
NCCL_SIDES = {
    "stock": None,
    "watch": {},
    "route": ROUTE,
    "route, bf16": {**ROUTE, "HVDSHIM_ENGINE_COMPRESSION": "bf16"},
}
GROUPS = ["200x1024", "200x16384", "100x524288", "1x33554432"]
DDP, LONE, SHIM = "DDP", "no communication", "distribute"

Times = dict[str, list[float]]


def of_rank(rank: int, gpus: int) -> dict[str, str]:
    return {"RANK": str(rank), **({**ON_ONE_GPU, "NCCL_HOSTID": f"rank{rank}"} if gpus < 2 else {})}


def take_turns(title: str, sides: list[Side], order: str, turns: int) -> Times:
    """The first side is the baseline, for the values too."""
    times: Times = {side.name: [] for side in sides}
    for counts, ordered in rounds(sides, turns):
        values = {}
        for side in ordered:
            seconds, values[side.name] = side.take_turn(order)
            times[side.name] += [statistics.mean(seconds)] * counts
        expected = values[sides[0].name]
        if expected == "False" or not all(
            same_value(values[name], expected, 1e-2) for name in values.keys() - {LONE}
        ):
            raise HarnessError(f"{title}: the results are wrong: {values}")
    print(f"\n{title}; medians of {turns} turns, and the speed against {sides[0].name}, with quartiles")
    for name, own in times.items():
        print(
            f"{name:20}{format_seconds(statistics.median(own)):>10}  {compare(times[sides[0].name], own)}",
            flush=True,
        )
    return times


def groups(build: Path, gpus: int, turns: int, orders: list[str]) -> dict[str, Times]:
    with contextlib.ExitStack() as stack:
        sides = [Side(name, 2, stack) for name in NCCL_SIDES]
        for side, settings in zip(sides, NCCL_SIDES.values()):
            # The report that proves the routing also has each group timed, so `route` pays for two events.
            report = {} if settings else {"HVDSHIM_REPORT_FILE": ""}
            preload = (
                {} if settings is None else {"LD_PRELOAD": str(build / "libhvdshim.so"), **settings, **report}
            )
            for rank in range(2):
                side.start(
                    [sys.executable, str(ROOT / "bench/gpu_rank.py"), str(side.folder)],
                    PYTHONPATH=os.pathsep.join(sys.path),  # with tests/support, for cuda_api
                    **preload,
                    **of_rank(rank, gpus),
                )
        results = {order: take_turns(f"A group of {order} bytes", sides, order, turns) for order in orders}
        for side in sides:
            side.end((lambda report: bool(report["routed"])) if NCCL_SIDES[side.name] else None)
    return results


def training(model: str, build: Path, gpus: int, turns: int) -> Times:
    with contextlib.ExitStack() as stack:
        sides = [Side(name, 2, stack) for name in (DDP, LONE, SHIM)]
        for side in sides:
            script = [sys.executable, str(ROOT / "bench/steps.py"), model, str(side.folder), "--device"]
            if side.name == SHIM:
                side.start([str(build / "hvdshim"), "distribute", "-np", "2", *script, "cuda"])
                continue
            for half in range(2):
                flags = [f"cuda:{half % gpus}", "--half", str(half), *["--ddp"] * (side.name == DDP)]
                side.start([*script, *flags], **of_rank(half, gpus))
        times = take_turns(f"A step of {model}", sides, "go", turns)
        way = "gradients_nccl" if gpus > 1 else "gradients_staged"
        for side in sides:
            side.end((lambda report: bool(report[way])) if side.name == SHIM else None)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--turns", type=positive, default=10)
    parser.add_argument("--mebibytes", type=positive, default=64, help="for the kernels")
    parser.add_argument("--groups", nargs="+", default=GROUPS, metavar="TENSORSxBYTES")
    parser.add_argument("parts", nargs="*", default=PARTS, help=" ".join(PARTS))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; they are: {' '.join(PARTS)}")
    if args.turns < 2:
        parser.error("this needs two turns")
    try:
        import cuda_api
        import gpu_kernels

        gpus = cuda_api.device_count()
    except OSError as error:
        raise HarnessError(f"this needs a GPU and NCCL: {error}") from None
    os.environ.update(LOCAL_NCCL)
    if gpus < 2:
        print("Both ranks share one GPU, and NCCL uses sockets. That flatters packing and compression.")
    build, results = args.build.resolve(), dict[str, object]()
    for part in args.parts:
        if part == "kernels":
            results[part] = gpu_kernels.measure(build / "libhvdshim.so", args.mebibytes << 20, args.turns)
        elif part == "nccl":
            results[part] = groups(build, gpus, args.turns, args.groups)
        else:
            results[part] = training(part, build, gpus, args.turns)
    document = {"schema": 1, "gpus": gpus, "seconds": results}
    (build / "bench-gpu.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    run_main(main)
