"""Running Shardmesh from its source folders, with wheels for the packages that a host lacks."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build" / "gpu-wheels"
_WHEELS_PYTHON = (3, 12)
_MAX_WHEEL_BYTES = 50_000_000
# A GPU host has torch and transformers, and so the packages that they need.
_ON_THE_HOST = {"torch", "transformers", "huggingface-hub", "safetensors", "numpy", "jinja2"}
_FOR_THE_TESTS = ["openai", "pytest", "pytest-timeout"]


def _project() -> dict:
    return tomllib.loads((ROOT / "pyproject.toml").read_text())


def environment(scratch: Path) -> dict[str, str]:
    """For child processes. Any gathered wheels are unpacked into `scratch`."""
    packages = _project()["tool"]["scikit-build"]["wheel"]["packages"]
    path = [ROOT, *((ROOT / package).parent for package in packages)]
    if sys.version_info[:2] == _WHEELS_PYTHON:
        for wheel in WHEELS.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
        path.append(scratch)
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*map(str, path), *inherited])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the host's own plugins may need other versions
        "HF_HUB_OFFLINE": "1",
    }


def gather_wheels() -> None:
    project = _project()["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["router"], *extras["scheduler"], *extras["worker"]]
    names = {re.split("[<>=]", requirement)[0] for requirement in wanted} - _ON_THE_HOST
    platforms = ["manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(17, 32))]
    shutil.rmtree(WHEELS, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--python-version={'.'.join(map(str, _WHEELS_PYTHON))}", f"--dest={WHEELS}"]
    command += [f"--platform={platform}_x86_64" for platform in platforms]
    command += [f"--constraint={ROOT / 'constraints.txt'}", *sorted(names), *_FOR_THE_TESTS]
    if subprocess.run(command, timeout=600).returncode:
        sys.exit("pip could not download the wheels. Its own message is above.")
    size = sum(wheel.stat().st_size for wheel in WHEELS.iterdir())
    print(f"{size / 1e6:.0f} MB are in {WHEELS.relative_to(ROOT)}. Copy it with the checkout.")
    if size > _MAX_WHEEL_BYTES:
        sys.exit(f"That is more than the {_MAX_WHEEL_BYTES / 1e6:.0f} MB that the docs promise.")


if __name__ == "__main__":
    gather_wheels()
