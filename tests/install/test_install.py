"""Installs into new environments, as the Dockerfile does, and serves away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy import dockerfile
from tests.deploy.dockerfile import DEPLOY
from tests.support.mesh import Mesh, greedy, serving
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


def replay(stage, source, root, wheels):
    """Run the Dockerfile's steps for a stage, with `root` for its file system. Returns its venv."""
    places = {"/opt/shardmesh": root / "venv", "/source": root / "source", "/wheels": wheels}

    def moved(text):
        return re.sub("|".join(places), lambda found: str(places[found[0]]), text)

    allowed = re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE)
    folder, path = root, f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for word, rest in dockerfile.STAGES[stage]:
        match word, *rest.split():
            case "RUN", *_:
                # pip's own index stands in for PyTorch's, which a test may be unable to reach.
                script = re.sub(r"--index-url \S+", "", moved(rest))
                call("sh", "-c", script, cwd=folder, env={"PATH": path, "PIP_QUIET": "1"})
            case "ENV", setting:
                path = moved(setting).removeprefix("PATH=").replace("$PATH", path)
            case "WORKDIR", name:
                (folder := Path(moved(name))).mkdir()
            case "COPY", name, ".":
                call("cp", "-r", *(allowed if name == "." else [name]), folder, cwd=source)
            case step:
                assert step == ("COPY", "--from=wheel", "/wheels", "/wheels")
    return root / "venv"


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    replay("wheel", source, tmp_path_factory.mktemp("wheel"), wheels)
    (built,) = wheels.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def venv(source, wheel, tmp_path_factory):
    """That of the CPU image. Shared, so that torch is installed once."""
    return replay("cpu-packages", source, tmp_path_factory.mktemp("cpu"), wheel.parent)


def pip(venv, *arguments, env=None):
    call(sys.executable, "-m", "pip", "--python", venv, "--quiet", *arguments, env=env)


def check(mesh, model):
    """Returns the back end's name."""
    assert_matches_transformers(model, [5, 6], mesh.client.generate([5, 6], greedy(10, logprobs=1)))
    return mesh.group().ranks[0].backend


def test_a_wheel_is_a_light_client(wheel, mesh, tied_model, tmp_path):
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    pip(tmp_path, "install", *PINS, wheel)
    shardmesh = [tmp_path / "bin/shardmesh"]
    assert not list(tmp_path.glob("lib/*/site-packages/torch"))
    assert "is ready" in run("status", "--scheduler", mesh.scheduler, command=shardmesh).stdout
    chat = run("chat", "--router", mesh.grpc, "--max-tokens=5", input="hi", command=shardmesh)
    assert (chat.returncode, chat.stderr) == (0, "")
    assert "needs the server extra" in refusal("serve", tied_model, command=shardmesh)
    assert "needs the worker extra" in refusal("worker", command=shardmesh)
    assert "needs the ray extra" in refusal("ray", tied_model, command=shardmesh)


def test_the_images_install_steps_give_a_mesh(source, wheel, venv, tied_model, tmp_path):
    slim = replay("slim-packages", source, tmp_path, wheel.parent)
    assert not list(slim.glob("lib/*/site-packages/torch"))
    with Mesh() as mesh:
        in_slim = {"command": [slim / "bin/shardmesh"], "cwd": tmp_path}
        mesh.start("scheduler", tied_model, "-tp", 2, **in_slim)
        mesh.start("router", **in_slim)
        mesh.start("worker", "--ranks=2", command=[venv / "bin/shardmesh"], cwd=tmp_path)
        mesh.wait_until_ready()
        assert check(mesh, tied_model).startswith("cpu (")
        chat = mesh.client.chat([{"role": "user", "content": "hi"}], greedy(3))
        assert len(chat.token_ids) == 3


def test_a_git_url_without_a_compiler_serves_with_a_warning(source, venv, tied_model, tmp_path):
    pip(venv, "uninstall", "--yes", "shardmesh")
    requirement = f"shardmesh[server] @ git+{source.as_uri()}"
    pip(venv, "install", *PINS, requirement, env={"CXX": "/no/compiler", "CC": "/no/compiler"})
    with serving(tied_model, "-tp", 2, command=[venv / "bin/shardmesh"], cwd=tmp_path) as mesh:
        assert check(mesh, tied_model) == "reference"
        assert "The CPU kernels were not built" in mesh.serve.log
