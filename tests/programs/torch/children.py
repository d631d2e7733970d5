"""Sets no seed, and notes what each of its processes draws."""

import ast
import json
import multiprocessing
import os
import random
import subprocess
import sys

import numpy as np


def draws():
    return [random.random(), random.Random().random(), np.random.default_rng().random(), np.random.rand()]


def in_child(method):
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=send, args=[theirs])
    child.start()
    child.join()
    return ours.recv()


def send(pipe):
    pipe.send(draws())


def in_program(**options):
    return ast.literal_eval(
        subprocess.check_output([sys.executable, __file__, "print"], text=True, **options)
    )


if __name__ == "__main__" and sys.argv[1:]:
    print(draws())
elif __name__ == "__main__":
    seen = {method: [in_child(method) for _ in range(3)] for method in ("fork", "spawn", "forkserver")}
    seen.update(
        program=[in_program() for _ in range(3)], bare=[in_program(env={}) for _ in range(3)], own=[draws()]
    )
    with open(f"results/{os.environ.get('HVDSHIM_RANK', 0)}.json", "w") as file:
        json.dump(seen, file)
