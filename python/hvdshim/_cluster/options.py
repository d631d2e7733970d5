"""What the user chose for a job, as the launcher takes it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Union

from ._elasticity import Elasticity
from ._paths import command

AnyPath = Union[str, "os.PathLike[str]"]


@dataclass(frozen=True)
class Options:
    mode: str = "distribute"
    config: AnyPath | None = None
    settings: Mapping[str, object] | None = None
    env: Mapping[str, str] | None = None
    working_dir: AnyPath | None = None
    network_interface: str | None = None
    start_timeout: float | None = None
    placement_timeout: float = 100

    def __post_init__(self) -> None:
        if self.mode not in ("distribute", "accelerate"):
            raise ValueError(f'mode must be "distribute" or "accelerate", not {self.mode!r}')
        if not self.placement_timeout > 0:
            raise ValueError(f"placement_timeout must be above 0, not {self.placement_timeout!r}")
        if self.start_timeout is not None and not self.start_timeout > 0:
            raise ValueError(f"start_timeout must be above 0, not {self.start_timeout!r}")
        if not isinstance(self.network_interface, (str, type(None))):
            raise ValueError(f'network_interface is text such as "eth0,ib0", not {self.network_interface!r}')

    def elastic(self, elasticity: Elasticity) -> Options:
        return replace(self, settings={**(self.settings or {}), **elasticity.settings()})

    def variables(self) -> dict[str, str]:
        chosen = {name: str(value) for name, value in (self.env or {}).items()}
        for key, value in (self.settings or {}).items():
            text = ("off", "on")[value] if isinstance(value, bool) else str(value)
            chosen["HVDSHIM_" + key.replace(".", "_").upper()] = text
        if chosen.setdefault("HVDSHIM_JOB_MODE", self.mode) != self.mode:
            raise ValueError("give the mode as mode=..., not as a setting")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(("HVDSHIM_", "HOROVOD_")) and name != "HVDSHIM_CONFIG"
        }
        return {**inherited, **chosen}

    def checked_config(self) -> bytes | None:
        """The file's text, which the hosts may not have. A mistake shows here, before any wait for them."""
        path = self.config or os.environ.get("HVDSHIM_CONFIG")
        text = Path(path).read_bytes() if path else None
        verdict = subprocess.run(
            [command(), "config", *(["--config", "/dev/stdin"] if path else [])],
            input=text or b"",
            env={**os.environ, **self.variables()},
            capture_output=True,
        )
        if verdict.returncode:
            raise ValueError(verdict.stderr.decode(errors="replace").replace("/dev/stdin", str(path)).strip())
        return text
