"""What must hold on a GPU. test_gpu.py runs it on the mocks, and run.py on a real one, without pytest."""

import importlib
import pkgutil

# Importing a module enters its checks in machine.CHECKS.
for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
