"""Hatchling's build hook: runs `make install` into a temporary folder, and puts that into the wheel."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

# Only pip's build environment has Hatchling.
from hatchling.builders.hooks.plugin.interface import BuildHookInterface  # type: ignore[import-not-found]

# Every folder is given, because the environment may set any of them.
LAYOUT = ["PREFIX=", "BINDIR=/bin", "LIBDIR=/lib", "DATADIR=/share", "MANDIR=/share/man"]


class NativeFiles(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            sys.exit("hvdshim runs on Linux only")
        if not shutil.which("make"):
            sys.exit("hvdshim: make is missing; building needs it, a C compiler and inih (libinih-dev)")
        self.stage = tempfile.TemporaryDirectory(prefix="hvdshim-wheel-")
        stage = Path(self.stage.name)
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        make = ["make", "-s", jobs, "install", f"DESTDIR={stage}", *LAYOUT]
        if subprocess.run(make, cwd=self.root).returncode:
            sys.exit("hvdshim: the build failed; make has named the cause above")

        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
        build_data["shared_scripts"] = {str(stage / "bin/hvdshim"): "hvdshim"}
        build_data["shared_data"] = {str(stage / folder): folder for folder in ("lib", "share")}
        if version != "editable":  # `pip install --target` drops lib/, so the package has a copy
            build_data["force_include"][str(stage / "lib/libhvdshim.so")] = "hvdshim/libhvdshim.so"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.stage.cleanup()
