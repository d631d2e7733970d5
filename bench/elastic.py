"""`make bench-elastic`: what on_failure = continue adds to a step, and how soon survivors train again."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
from pathlib import Path

from harness import ROOT, TESTHOSTS, HarnessError, execute, format_seconds, positive, run_main
from turns import Side, compare, rounds, two_cores


def launcher(build: Path, hosts: bool, ranks: int) -> list[str]:
    pinned, command = ["taskset", "-c", ",".join(two_cores())], [str(build / "hvdshim"), "distribute"]
    if not hosts:
        return [*pinned, *command, "-np", str(ranks)]
    path = f"PATH={build}/tools/openmpi5/bin:{os.environ['PATH']}"
    # Test hosts share the cores, and each would bind its first rank to the same one.
    inside = [TESTHOSTS, "2", "env", path, "HVDSHIM_LAUNCH_BIND=off"]
    return [*pinned, *inside, *command, "-H", f"host1:1,host2:{ranks - 1}"]


def measure_cost(model: str, command: list[str], turns: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        sides = [Side(name, 2, stack) for name in ("stop", "continue")]
        for side in sides:
            program = [sys.executable, str(ROOT / "bench/steps.py"), model, str(side.folder)]
            side.start(
                [*command, *program],
                HVDSHIM_ELASTIC_ON_FAILURE=side.name,
                HVDSHIM_ELASTIC_SNAPSHOT_INTERVAL="never",
            )
        times: dict[str, list[float]] = {side.name: [] for side in sides}
        for counts, order in rounds(sides, turns):
            answers = {side.name: side.take_turn() for side in order}
            if len({value for _, value in answers.values()}) != 1:
                raise HarnessError(f"the weights differ: {answers}")
            for name, (seconds, _) in answers.items():
                times[name] += [statistics.mean(seconds)] * counts
        sides[0].end(lambda report: report["gradients_overlapped"])
        sides[1].end(lambda report: report["routed"] and not report["gradients_overlapped"])
    print(
        f"  {model:12}{format_seconds(statistics.median(times['stop'])):>10}  "
        f"{compare(times['continue'], times['stop'])}",
        flush=True,
    )
    return times


def measure_recovery(command: list[str], trials: int) -> list[float]:
    found = []
    for trial in range(trials):
        program = ["--on-failure", "continue", sys.executable, str(ROOT / "bench/recovery.py"), str(trial)]
        done = execute([*command, *program], {**os.environ, "OMP_NUM_THREADS": "1"}, 300)
        if done.returncode or "going on without" not in done.stderr or "starting again" in done.stderr:
            raise HarnessError(f"the job has not continued:\n{done.stderr}")
        found.append(float(done.stdout))
    least, middle, most = (format_seconds(pick(found)) for pick in (min, statistics.median, max))
    print(f"  from a kill to the end of a newly sliced step: {middle} ({least} to {most})", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--turns", type=positive, default=20)
    parser.add_argument("--trials", type=positive, default=8)
    parser.add_argument("models", nargs="*", default=["mlp", "deep", "transformer"])
    args = parser.parse_args()
    build, results = args.build.resolve(), {}
    for hosts, place in enumerate(["one host", "two hosts"]):
        if hosts and not (build / "tools/openmpi5").exists():
            print("Two hosts need Open MPI 5, which `make test-tools` installs.")
            break
        print(f"{place}: a step on 2 ranks, and its ratio with continue: medians, with quartiles")
        results[place] = {
            "steps": {
                model: measure_cost(model, launcher(build, bool(hosts), 2), args.turns)
                for model in args.models
            },
            "recovery": measure_recovery(launcher(build, bool(hosts), 3), args.trials),
        }
    (build / "bench-elastic.json").write_text(json.dumps({"schema": 1, "seconds": results}, indent=1) + "\n")


if __name__ == "__main__":
    run_main(main)
