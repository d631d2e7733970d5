"""`make demo`, on Fashion-MNIST: an MPI trainer and a PyTorch script, each with and without the shim."""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from harness import (
    MPIRUN,
    ROOT,
    Comparison,
    Harness,
    HarnessError,
    execute,
    local_environment,
    require_routing,
    run_main,
)


def compare_training(build: Path, runs: int, data: list[str]) -> Comparison:
    accuracy = re.compile(r"^accuracy (\S+)", re.MULTILINE)
    harness = Harness(build / "libhvdshim.so", runs, env=local_environment(), check=accuracy, wall=False)
    command = [MPIRUN, "-np", "2", str(build / "bench/train"), "1", *data]
    result = harness.compare("One epoch of Fashion-MNIST on 2 ranks", command)
    require_routing(result)
    if float(result.checked["shim"][0]) <= 80:
        raise HarnessError(f"the accuracy is only {result.checked['shim'][0]}%")
    return result


def train_script(launcher: list[str], data: list[str], variables: dict[str, str]) -> tuple[str, float]:
    """Returns the epoch's statistics, and the seconds of training."""
    done = execute(
        [*launcher, sys.executable, str(ROOT / "bench/fashion.py"), *data], {**os.environ, **variables}, 1800
    )
    found = re.search(r"(.+)\nafter (\S+) s", done.stdout)
    if done.returncode or not found:
        raise HarnessError(f"the script exited with status {done.returncode}\n{done.stderr[-2000:]}")
    return found[1], float(found[2])


def show_distribute(build: Path, data: list[str]) -> None:
    cores = [str(core) for core in sorted(os.sched_getaffinity(0))[:2]]
    one_core, two_cores = (["taskset", "-c", ",".join(cores[:count])] for count in (1, 2))
    launchers = {
        "python fashion.py, on one core": one_core,
        "python fashion.py, on two cores": two_cores,
        "hvdshim distribute -np 2 python fashion.py": [
            *two_cores,
            str(build / "hvdshim"),
            "distribute",
            "-np",
            "2",
        ],
    }
    print("\nOne epoch of a one-process PyTorch script:", flush=True)
    printed = set()
    with tempfile.TemporaryDirectory(prefix="hvdshim-") as scratch:
        report = Path(scratch, "report.json")
        for title, launcher in launchers.items():
            statistics, seconds = train_script(launcher, data, {"HVDSHIM_REPORT_FILE": str(report)})
            print(f"{title:44}{seconds:5.1f} s   {statistics}", flush=True)
            printed.add(statistics)
        counts = json.loads(report.read_text())
    print("Rank 0 trained on {own_samples} of {samples} samples.".format(**counts))
    if len(printed) > 1 or counts["own_samples"] > 0.55 * counts["samples"]:
        raise HarnessError("the two ranks did not share the work of one process")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--data", nargs=1, default=[], help="the folder with Fashion-MNIST's four .gz files")
    args = parser.parse_args()
    print(
        "Training three times stock and three times with LD_PRELOAD=libhvdshim.so; about a minute.\n",
        flush=True,
    )
    result = compare_training(args.build, 3, args.data)
    print(result.table())
    print(f"Test accuracy: {result.checked['stock'][0]}% stock, {result.checked['shim'][0]}% preloaded.")
    show_distribute(args.build.resolve(), args.data)


if __name__ == "__main__":
    run_main(main)
