"""`make demo`: one trainer binary on Fashion-MNIST, stock and preloaded."""

import argparse
import re
from pathlib import Path

from harness import MPIRUN, Comparison, Harness, HarnessError, local_environment, require_routing, run_main


def compare_training(build: Path, runs: int, data: list[str]) -> Comparison:
    accuracy = re.compile(r"^accuracy (\S+)", re.MULTILINE)
    harness = Harness(build / "libhvdshim.so", runs, env=local_environment(), check=accuracy, wall=False)
    command = [MPIRUN, "-np", "2", str(build / "bench/train"), "1", *data]
    result = harness.compare("One epoch of Fashion-MNIST on 2 ranks", command)
    require_routing(result)
    if float(result.checked["shim"][0]) <= 80:
        raise HarnessError(f"the accuracy is only {result.checked['shim'][0]}%")
    return result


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


if __name__ == "__main__":
    run_main(main)
