"""Compiling the kernels at first use, with the real NVRTC and the mock driver."""

import re
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import BUILD
from gpu.checks.machine import Machine, assert_carried_by
from gpu.test_gpu import MOCKS, plant
from ranks import OLDEST, installed

# CUDA 11.8's, as in the oldest PyTorch that we serve.
NVRTC_WHEEL = Path(sysconfig.get_path("platlib"), "nvidia/cuda_nvrtc")
ADVICE = "pip install nvidia-cuda-nvrtc"


@pytest.fixture
def machine(tmp_path):
    """The mocks lie where NCCL's wheel would. Empty files hide the system's NVRTC."""
    folder = tmp_path / "nvidia/nccl/lib"
    folder.mkdir(parents=True)
    for name in ("libcuda.so.1", "libnccl.so.2", "libtorch_mock.so"):
        shutil.copy(installed(MOCKS / name), folder)
    for version in ("", ".11.2", ".12", ".13"):
        (folder / f"libnvrtc.so{version}").touch()
    return Machine(BUILD, 8, OLDEST, BUILD / "tests/torch21/trainer", folder, timeout=120)


@pytest.fixture(scope="module")
def without_nvcc(tmp_path_factory):
    return plant(
        tmp_path_factory.mktemp("build"), "shim/kernel/gpu.c", {r".incbin \"pack.fatbin\"": ""}
    ).build


def test_a_driver_that_refuses_the_fatbin_gets_a_cubin(machine, tmp_path):
    (tmp_path / "nvidia/cuda_nvrtc").symlink_to(installed(NVRTC_WHEEL))
    old_driver = {"MOCK_OLD_DRIVER": 1, "log_level": "debug"}
    outcome = machine.nccl("streams", 2, **machine.preloaded(), on_rank_1=old_driver)
    assert outcome.report["passed_through_by_reason"] == {"alone": 1}
    assert "NVRTC 11.8 compiles the kernels for sm_86" in outcome.err


def test_a_build_without_nvcc_trains_on_a_gpu_that_is_newer_than_nvrtc(machine, without_nvcc):
    for library in installed(NVRTC_WHEEL).glob("lib/libnvrtc*"):
        (machine.mocks / library.name).unlink(missing_ok=True)
        (machine.mocks / library.name).symlink_to(library)
    plain = replace(machine, build=without_nvcc)
    outcome = plain.train_compiled(2, "gpu_exact_wide", MOCK_ARCH=120, log_level="debug")
    assert_carried_by("nccl", outcome)
    assert outcome.err.count("NVRTC 11.8 compiles the kernels for compute_90") == 2


def test_without_nvrtc_the_ranks_agree_and_say_what_to_install(machine, without_nvcc):
    plain = replace(machine, build=without_nvcc)
    outcome = machine.nccl("streams", **machine.preloaded(), on_rank_1=plain.preloaded(), CUDA_HOME="/none")
    assert outcome.report["passed_through_by_reason"] == {"kernels": 18} and ADVICE in outcome.err
    assert ADVICE in plain.train_compiled(2, "gpu_exact_wide", ok=False, CUDA_HOME="/none").err


@pytest.mark.parametrize(
    "place",
    [
        "python/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2",
        "python/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
        "python/site-packages/torch/lib/libnvrtc-672ee683.so.11.2",
        "libnvrtc.so.11.2",
        "../../shim/python3.9/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2",
    ],
    ids=["wheels", "wheels for CUDA 13", "libtorch", "conda", "hvdshim's environment"],
)
def test_an_environments_nvrtc_is_tried_before_the_systems(sandbox, tmp_path, place):
    """No NVRTC knows this GPU, so nothing is compiled, and the doctor names each that it has tried."""
    prefix = tmp_path / "{an} [odd] prefix/lib"
    site = prefix / "python/site-packages"
    for path in (site / "torch/lib/libtorch_cuda.so", site / "torch/__init__.py", prefix / place):
        path.parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "shim").mkdir(exist_ok=True)
    command, _ = (shutil.copy(BUILD / name, tmp_path / "shim") for name in ("hvdshim", "libhvdshim.so"))
    (site / "torch/lib/libtorch_cuda.so").touch()
    (site / "torch/__init__.py").touch()
    (prefix / place).symlink_to(installed(NVRTC_WHEEL / "lib/libnvrtc.so.11.2"))
    env = {
        "PYTHONPATH": str(site),
        "LD_LIBRARY_PATH": str(installed(MOCKS)),
        "MOCK_ARCH": "20",
        "MOCK_OLD_DRIVER": "1",
    }
    job = [command, "distribute", "-np", 2, OLDEST, "-c", "import torch"]
    row = re.search(r"GPU support +not ready +(.+)", sandbox.run(command, "doctor", *job, env=env).out)[1]
    first, second, *_ = re.findall(r"NVRTC (\S+) no longer knows sm_20", row)
    assert first == "11.8" != second and ADVICE in row
