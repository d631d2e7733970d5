"""Starts the agent, a worker or a helper of the launcher. It is run by its path, so needs no PYTHONPATH."""

import importlib
import os
import sys

if __name__ == "__main__":
    package = os.path.dirname(os.path.realpath(__file__))
    # This folder has a ray.py, which would hide Ray.
    path = [folder for folder in sys.path if os.path.realpath(folder) != package]
    sys.path[:] = [*path, os.path.dirname(package)]
    program = importlib.import_module(f"hvdshim._cluster.{sys.argv[1]}")
    sys.path[:] = path
    sys.exit(program.main(*sys.argv[2:]))
