import json
import os
import re
import shutil
import threading

import pytest

from tests.support.checkpoints import edit_config
from tests.support.families import save_family
from tests.support.hub import COMMIT, NAME, hub_with, save_in_shards
from tests.support.mesh import WITH_TOKEN, Mesh, greedy, serving
from tests.support.oracle import assert_matches_transformers
from tests.support.processes import eventually, free_ports, refusal, run
from tests.support.sabotage import Sabotage
from tests.support.scaled import write_modelopt_config


def test_a_model_downloads_once_with_progress_and_then_needs_no_hub(untied_model, tmp_path):
    folder = shutil.copytree(untied_model, tmp_path / "published")
    (folder / "consolidated.safetensors").write_text("a second copy, as some models have")
    variables = {"HF_HOME": str(tmp_path / "cache")}
    with hub_with(folder) as (address, sent):
        variables["HF_ENDPOINT"] = address
        with serving(NAME, "-tp", 2, env=variables) as mesh:
            answer = mesh.client.generate("the", greedy(10)).token_ids
            shares = [int(n) for n in re.findall(rf"Downloading {NAME}: (\d+)%", mesh.serve.log)]
            assert "is loading: " in mesh.serve.log
            status = run("status", f"--scheduler={mesh.scheduler}", env=variables).stdout
            assert f"Revision: {COMMIT}" in status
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
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub} | WITH_TOKEN
        mesh.start("scheduler", NAME, env=env)
        mesh.start("worker", env=env | Sabotage(tmp_path, deadline=3).env)
        mesh.diagnosis("phase-stalled", "while downloading the weights")
        eventually(lambda: mesh.group().ranks[0].phase == "downloading", "the phase")
        flows.set()
        eventually(lambda: mesh.status().ready, "the mesh")
        assert (mesh.status().diagnoses, sent.count("model.safetensors")) == ([], 1)


def own_cache(hub, folder):
    return WITH_TOKEN | {"HF_HOME": str(folder), "HF_ENDPOINT": hub}


def cached_weights(folder):
    return {file.name: file for file in folder.glob("hub/*/snapshots/*/*.safetensors")}


@pytest.mark.parametrize("xet", [True, False])
def test_of_two_default_downloads_only_a_damaged_one_is_fetched_again(tied_model, tmp_path, xet):
    with hub_with(tied_model, wait_for_weights=lambda: None, xet=xet) as (hub, _), Mesh() as mesh:
        good, bad = tmp_path / "good", tmp_path / "it's bad"
        mesh.start("scheduler", NAME, "-tp", 2, env=own_cache(hub, good))
        mesh.start("worker", env=own_cache(hub, bad))
        (file,) = eventually(lambda: cached_weights(bad), "weights").values()
        assert (file.resolve().parents[1] == bad / "hub/blobs") == xet
        file.chmod(0o644)
        with file.open("r+b") as opened:  # in place, so that the worker never sees it cut short
            opened.seek(-4, os.SEEK_END)
            opened.write(b"rot!")
        mesh.start("worker", env=own_cache(hub, good))
        damaged = mesh.diagnosis("weights-differ", "is not what the hub published")
        assert mesh.status().diagnoses == [damaged]
        assert run("-c", damaged.fix.partition("run there: ")[2], command=["sh"]).returncode == 0
        eventually(lambda: mesh.status().ready, "the mesh")
        assert file.read_bytes() == (tied_model / file.name).read_bytes()


def test_each_host_of_a_pipeline_downloads_its_own_stage(tmp_path):
    folder = save_in_shards(save_family(tmp_path / "whole", "qwen3"), tmp_path / "published")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    with hub_with(folder, wait_for_weights=lambda: None) as (hub, _), Mesh() as mesh:
        layout = "-pp=2", "--pipeline-layers=1,2", "--dtype=float32"
        mesh.start("scheduler", NAME, *layout, env=own_cache(hub, tmp_path / "scheduler"))
        mesh.start("router")
        for name in "ab":
            mesh.start("worker", env=own_cache(hub, tmp_path / name))
        mesh.wait_until_ready()
        reply = mesh.client.generate([5, 6], greedy(10, logprobs=1))
    assert_matches_transformers(folder, [5, 6], reply)
    first, last = sorted((cached_weights(tmp_path / name).keys() for name in "ab"), key=len)
    assert first == {index[key] for key in index if re.search(r"embed_tokens|layers\.0\.", key)}
    assert last == {index[key] for key in index if "layers.0." not in key}
    assert first - last and not cached_weights(tmp_path / "scheduler")


def test_a_scheduler_needs_only_the_small_files_in_its_cache(tied_model, tmp_path):
    with hub_with(tied_model, wait_for_weights=lambda: None) as (hub, sent), Mesh() as mesh:
        offline = own_cache(hub, tmp_path / "scheduler") | {"HF_HUB_OFFLINE": "1"}
        for env in (own_cache(hub, tmp_path / "scheduler"), offline):
            assert run("plan", NAME, "--device=cpu", env=env).returncode == 0
        mesh.start("scheduler", NAME, env=offline)
        mesh.start("worker", env=own_cache(hub, tmp_path / "worker"))
        eventually(lambda: mesh.status().ready, "the mesh")
    assert sent.count("model.safetensors") == 1
    assert not cached_weights(tmp_path / "scheduler")


def test_what_cannot_be_served_is_refused_before_its_weights_download(tmp_path):
    folder = save_in_shards(save_family(tmp_path / "whole", "glm4_moe"), tmp_path / "published")
    edit_config(folder, num_nextn_predict_layers=1)
    command = "scheduler", NAME, f"--listen=127.0.0.1:{free_ports(1)[0]}"
    with hub_with(folder, wait_for_weights=lambda: None) as (hub, sent):
        env = own_cache(hub, tmp_path / "cache")
        message = refusal(*command, "--speculative-method=mtp", env=env)
        assert "lack the multi-token prediction head" in message
        write_modelopt_config(folder, "NVFP4")
        assert "ModelOpt's 'NVFP4' are not supported" in refusal(*command, env=env)
    assert not [name for name in sent if name.endswith(".safetensors")]
