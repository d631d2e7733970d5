"""Runs a launcher with a timeout, on this machine's loopback. The benchmarks use this too."""

from __future__ import annotations

import contextlib
import os
import random
import shlex
import shutil
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTHOSTS = str(ROOT / "scripts/testhosts")
MPIRUN = "mpirun.openmpi" if shutil.which("mpirun.openmpi") else "mpirun"

# Keeps a job on this machine's loopback.
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}
LOCAL_NCCL = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_RAS_ENABLE": "0",
}
# NCCL lets ranks share a GPU if each also has an NCCL_HOSTID of its own.
ON_ONE_GPU = {"ONE_GPU": "1", "NCCL_NET": "Socket", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


class HarnessError(Exception):
    """A run failed, or its results cannot be trusted."""


def free_port() -> int:
    """Below Linux's ephemeral range, so that no connection takes it before its server has started."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def execute(
    command: Sequence[str], env: Mapping[str, str], timeout: float, cwd: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Like subprocess.run, but a launcher that is cut short gets the chance to end its ranks."""
    try:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise HarnessError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        out, err = process.communicate(timeout=timeout)
    except BaseException as error:
        err = ""
        for number in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                _, err = process.communicate(timeout=5)
        if isinstance(error, subprocess.TimeoutExpired):
            raise HarnessError(f"{shlex.join(command)} did not end in {timeout:g} s\n{err[-2000:]}") from None
        raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)
