"""Runs the checks on a real GPU. It needs a built library and PyTorch, and nothing else."""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from checks.machine import CHECKS, HERE, Machine, Unavailable
from checks.nccl import ddp


def count_gpus():
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(probe, capture_output=True, text=True)
    if answer.returncode:
        sys.exit(f"{sys.executable} has no PyTorch; name another with GPU_PYTHON")
    return int(answer.stdout) or sys.exit(
        "PyTorch finds no GPU here. `make test` runs these checks on mocks."
    )


def compile_trainer(folder):
    if not shutil.which("c++"):
        return None
    trainer, source = folder / "trainer", HERE.parent / "programs/libtorch/trainer.cpp"
    cuda = ["-Wl,--no-as-needed", "-ltorch_cuda", "-lc10_cuda"]
    subprocess.run(
        [HERE.parents[1] / "scripts/libtorch-c++", sys.executable, "-o", trainer, source, *cuda], check=True
    )
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("words", nargs="*", help="run only the checks that have one of these in their names")
    options = parser.parse_args()
    checks = {**CHECKS, "ddp": ddp}
    chosen = [name for name in checks if not options.words or any(word in name for word in options.words)]
    if not chosen:
        sys.exit(f"there is no such check; they are: {' '.join(checks)}")
    machine, failed = Machine(options.build.resolve(), count_gpus()), []
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            start, verdict = time.monotonic(), "ok"
            try:
                if name == "distribute_compiled":
                    machine.trainer = compile_trainer(Path(folder))
                checks[name](machine)
            except Unavailable as why:
                verdict = f"skipped: {why}"
            except Exception:
                verdict = f"FAILED\n{traceback.format_exc()}"
                failed.append(name)
            print(f"{name} ({time.monotonic() - start:.0f} s): {verdict}", flush=True)
    sys.exit(f"failed: {' '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
