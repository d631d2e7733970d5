"""`make bench-gloo`: torch.distributed.all_reduce on two ranks under torchrun, stock and preloaded."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import sys
from pathlib import Path

from harness import ROOT, HarnessError, format_seconds, free_port, positive, run_main
from turns import Side, compare, rounds, routed_all, two_cores

SIZES = {"4 B": 4, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}


def start(name: str, stack: contextlib.ExitStack, **variables: str) -> Side:
    side = Side(name, 2, stack)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    script = [str(ROOT / "bench/gloo_rank.py"), str(side.folder)]
    side.start(["taskset", "-c", ",".join(two_cores()), *torchrun, *script], **variables)
    return side


def measure(sides: list[Side], size: int, turns: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {side.name: [] for side in sides}
    for counts, order in rounds(sides, turns):
        for side in order:
            seconds, right = side.take_turn(str(size))
            if right != "True":
                raise HarnessError(f"{side.name}: a wrong sum at {size} bytes")
            times[side.name] += [max(seconds)] * counts
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--turns", type=positive, default=30)
    args = parser.parse_args()
    results = {}
    with contextlib.ExitStack() as stack:
        stock = start("stock", stack)
        shim = start("shim", stack, LD_PRELOAD=str(args.build.resolve() / "libhvdshim.so"))
        print(f"medians of {args.turns} turns\n{'':8}{'Gloo':>10}{'preloaded':>12}  speed-up, with quartiles")
        for name, size in SIZES.items():
            times = results[name] = measure([stock, shim], size, args.turns)
            theirs, ours = (format_seconds(statistics.median(own)) for own in times.values())
            print(f"{name:8}{theirs:>10}{ours:>12}  {compare(times['stock'], times['shim'])}", flush=True)
        stock.end()
        shim.end(routed_all)
    (args.build / "bench-gloo.json").write_text(
        json.dumps({"schema": 1, "seconds": results}, indent=1) + "\n"
    )


if __name__ == "__main__":
    run_main(main)
