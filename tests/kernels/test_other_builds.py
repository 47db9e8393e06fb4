"""The kernels as Python cannot load them here: for Arm, and under the sanitizers."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from shardmesh_worker._kernels import instruction_sets

ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def checked_sets(folder, settings, launcher=()):
    if missing := [tool for tool in ("cmake", *launcher) if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    options = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", folder, *options], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "4"], check=True)
    lines = subprocess.check_output([*launcher, folder / "cross_check"], text=True).splitlines()
    differences = dict(map(str.split, lines))
    assert all(float(difference) < 1e-3 for difference in differences.values()), differences
    return list(differences)


@pytest.mark.skipif(not shutil.which(ARM_COMPILER), reason=f"{ARM_COMPILER} is not installed")
def test_neon_agrees_with_the_baseline(tmp_path):
    settings = {
        "BUILD_TYPE": "Release",
        "SYSTEM_NAME": "Linux",
        "SYSTEM_PROCESSOR": "aarch64",
        "CXX_COMPILER": ARM_COMPILER,
        "EXE_LINKER_FLAGS": "-static",
    }
    launcher = [] if platform.machine() == "aarch64" else [ARM_EMULATOR]
    assert checked_sets(tmp_path, settings, launcher) == ["neon", "baseline"]


def test_no_kernel_reaches_outside_its_arrays(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    assert checked_sets(tmp_path, {"CXX_FLAGS": flags}) == instruction_sets()
