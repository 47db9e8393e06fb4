"""Installs into a new environment, and serves away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mesh import greedy, serving
from tests.support.oracle import assert_matches_transformers
from tests.support.processes import environment, refusal, run

ROOT = Path(__file__).parents[2]
PINS = [f"--{kind}={ROOT / 'constraints.txt'}" for kind in ("constraint", "build-constraint")]

pytestmark = pytest.mark.timeout(1800)


def call(*command, cwd=None, env=None):
    subprocess.run(command, check=True, cwd=cwd, env=environment(env))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree."""
    folder = tmp_path_factory.mktemp("install") / "source"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv", "build"))
    call("git", "init", "-q", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "all", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Shared, so that torch is installed once."""
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


def pip(venv, *arguments, env=None):
    call(sys.executable, "-m", "pip", "--python", venv, "--quiet", *arguments, env=env)


def serve_and_check(venv, model, folder):
    """Returns the back end's name and the log."""
    with serving(model, "-tp", 2, command=[venv / "bin/shardmesh"], cwd=folder) as mesh:
        reply = mesh.client.generate([5, 6], greedy(10, logprobs=1))
        assert_matches_transformers(model, [5, 6], reply)
        return mesh.group().ranks[0].backend, mesh.serve.log


def test_a_wheel_is_a_light_client_and_with_the_extra_a_server(
    source, venv, mesh, tied_model, tmp_path
):
    pip(venv, "wheel", *PINS, "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    pip(venv, "install", *PINS, wheel)
    shardmesh = [venv / "bin/shardmesh"]
    assert not list(venv.glob("lib/*/site-packages/torch"))
    assert "is ready" in run("status", "--scheduler", mesh.scheduler, command=shardmesh).stdout
    chat = run("chat", "--router", mesh.grpc, "--max-tokens=5", input="hi", command=shardmesh)
    assert (chat.returncode, chat.stderr) == (0, "")
    assert "needs the server extra" in refusal("serve", tied_model, command=shardmesh)
    assert "needs the worker extra" in refusal("worker", command=shardmesh)

    pip(venv, "install", *PINS, f"{wheel}[server]")
    assert serve_and_check(venv, tied_model, tmp_path)[0].startswith("cpu (")


def test_a_git_url_without_a_compiler_serves_with_a_warning(source, venv, tied_model, tmp_path):
    pip(venv, "uninstall", "--yes", "shardmesh")
    requirement = f"shardmesh[server] @ git+{source.as_uri()}"
    pip(venv, "install", *PINS, requirement, env={"CXX": "/no/compiler", "CC": "/no/compiler"})
    backend, log = serve_and_check(venv, tied_model, tmp_path)
    assert backend == "reference"
    assert "The CPU kernels were not built" in log
