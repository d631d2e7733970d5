"""Runs scripts from scripts/ one after another, because importing PyTorch takes longer than they do."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import torch
from common import activations, record

results = {}
for words in sys.argv[1:]:
    name, *sys.argv[1:] = words.split()
    torch.set_default_dtype(torch.float32)
    with contextlib.redirect_stdout(io.StringIO()) as printed, activations() as saved:
        runpy.run_path(str(Path(__file__).parent / f"scripts/{name}.py"), run_name="__main__")
    results[words] = {"printed": printed.getvalue(), "rows": sum(saved)}
record(results)
