import re
import shutil
import threading

from tests.support.hub import NAME, hub_with
from tests.support.mesh import WITH_TOKEN, Mesh, greedy, serving
from tests.support.processes import eventually, free_ports, refusal, run
from tests.support.sabotage import Sabotage


def test_a_model_downloads_once_with_progress_and_then_needs_no_hub(untied_model, tmp_path):
    folder = shutil.copytree(untied_model, tmp_path / "published")
    (folder / "consolidated.safetensors").write_text("a second copy, as some models have")
    variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    with hub_with(folder) as (address, sent):
        variables["HF_ENDPOINT"] = address
        with serving(NAME, "-tp", 2, env=variables) as mesh:
            answer = mesh.client.generate("the", greedy(10)).token_ids
            shares = [int(n) for n in re.findall(rf"Downloading {NAME}: (\d+)%", mesh.serve.log)]
            assert "is loading: " in mesh.serve.log
        listen = f"--listen=127.0.0.1:{free_ports(1)[0]}"
        with_password = {"HF_ENDPOINT": address.replace("://", "://me:hunter2@")}
        typo = refusal("scheduler", "org/typo", listen, env=variables | with_password)
        assert "Check the name" in typo
        assert "hunter2" not in typo

    assert shares == sorted(shares)
    assert any(0 < share < 100 for share in shares)
    weights = sorted(name for name in sent if name.endswith(".safetensors"))
    assert weights == sorted(file.name for file in untied_model.glob("*.safetensors"))
    with serving(NAME, "-tp", 2, env=variables) as mesh:
        assert "Using the cached copy" in mesh.serve.log
        assert mesh.client.generate("the", greedy(10)).token_ids == answer


def test_a_download_that_stands_still_is_named_but_not_cut_off(tied_model, tmp_path):
    flows = threading.Event()
    with (
        hub_with(tied_model, wait_for_weights=lambda: flows.wait(60)) as (hub, sent),
        Mesh() as mesh,
    ):
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub, "HF_HUB_DOWNLOAD_TIMEOUT": "60"}
        env |= WITH_TOKEN | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        mesh.start("scheduler", NAME, env=env)
        mesh.start("worker", env=env | Sabotage(tmp_path, deadline=3).env)
        mesh.diagnosis("phase-stalled", "while downloading the weights")
        eventually(lambda: mesh.group().ranks[0].phase == "downloading", "the phase")
        flows.set()
        eventually(lambda: mesh.status().ready, "the mesh")
        assert (mesh.status().diagnoses, sent.count("model.safetensors")) == ([], 1)


def test_a_damaged_download_is_fetched_again_after_pasting_the_fix(tied_model, tmp_path):
    with hub_with(tied_model, wait_for_weights=lambda: None) as (hub, _), Mesh() as mesh:

        def cache(name):
            variables = {"HF_HUB_CACHE": str(tmp_path / name), "HF_ENDPOINT": hub}
            return WITH_TOKEN | variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}

        mesh.start("scheduler", NAME, "-tp", 2, env=cache("good"))
        mesh.start("worker", env=cache("it's bad"))
        (file,) = eventually(lambda: [*tmp_path.glob("*/*/snapshots/*/*.safetensors")], "weights")
        file.write_bytes(file.read_bytes()[:-4] + b"rot!")
        mesh.start("worker", env=cache("good"))
        damaged = mesh.diagnosis("weights-differ", "is not what the hub published")
        assert run("-c", damaged.fix.partition("run there: ")[2], command=["sh"]).returncode == 0
        eventually(lambda: mesh.status().ready, "the mesh")
        assert file.read_bytes() == (tied_model / file.name).read_bytes()
