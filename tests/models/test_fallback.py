"""Decoders that are not built in."""

import threading

import pytest
import torch
from transformers import AutoConfig

from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.specs.fallback import Fallback, read_model
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.model.fallback import survey
from shardmesh_worker.model.fallback.model import FallbackModel
from shardmesh_worker.progress import Progress
from tests.support.accuracy import check_random_prompts
from tests.support.checkpoints import edit_config
from tests.support.engine import assert_serves_like_transformers, engine
from tests.support.families import save_family
from tests.support.hub import NAME, hub_with
from tests.support.mesh import Mesh, serving
from tests.support.oracle import TOLERANCE
from tests.support.processes import refusal
from tests.support.threads import assert_like_transformers, log_probabilities, on_ranks

_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4, "n_routed_experts": 4}
_PHI_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 128,
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
    "short_mscale": 1.2,
    "long_mscale": 1.2,
}
CASES = {
    "starcoder2": {"num_key_value_heads": 4, "sliding_window": 19},  # biases, in split pairs
    "olmo2": {},  # its norms span all heads, so layers are split one by one
    "deepseek_v2": {**_LATENT, "num_experts_per_tok": 4, "moe_intermediate_size": 20},
    "granite_swa": {"num_key_value_heads": 4, "sliding_window": 19, "attention_multiplier": 0.2},
    "phimoe": {"num_key_value_heads": 4, "num_local_experts": 4, "rope_scaling": _PHI_ROPE},
    "opt": {"do_layer_norm_before": False, "word_embed_proj_dim": 32},  # as OPT-350M
}


def load(folder, group, *, dummy=False):
    config, backend = read_object(folder / "config.json"), ReferenceBackend(torch.device("cpu"))
    weights = None if dummy else folder
    return FallbackModel(read_model(config), config, weights, backend, group, Progress.create())


@pytest.mark.parametrize("model_type", CASES)
def test_slices_match_transformers(tmp_path, model_type):
    folder, loading = save_family(tmp_path, model_type, **CASES[model_type]), threading.Lock()

    def work(group):
        with loading:  # transformers changes global settings while it loads
            model = load(folder, group)
        model.probe()
        return log_probabilities(model), model.bytes_held

    assert survey.refusal_of(read_object(folder / "config.json"), 1) == ""
    # transformers rounds the latent, and we round the keys and values that come from it.
    tolerance = 3 * TOLERANCE if model_type == "deepseek_v2" else TOLERANCE
    whole, size = on_ranks(1, work)
    assert_like_transformers(folder, whole, tolerance)
    if model_type != "opt":
        split, share = on_ranks(3, work)
        assert_like_transformers(folder, split, tolerance)
        assert share < 0.75 * size


def test_dummy_weights_and_missing_ones(tmp_path):
    edit_config(save_family(tmp_path, "olmo2"), num_hidden_layers=4)
    on_ranks(1, lambda group: load(tmp_path, group, dummy=True).probe())
    with pytest.raises(ModelError, match=r"layers\.3\..* is missing"):
        on_ranks(1, lambda group: load(tmp_path, group))


@pytest.mark.parametrize(
    ("model_type", "ranks", "words"),
    [
        ("gpt_neox", 2, ""),  # of 20 billion parameters, none of which is made
        ("gpt_bigcode", 2, "no tensor-parallel plan"),
        ("mamba", 1, "not a paged KV cache"),
        ("electra", 1, "not a causal model"),
        ("mpt", 1, "does not use transformers' attention interface"),
        ("distilbert", 1, "no class that generates text"),
    ],
)
def test_a_config_alone_tells_what_can_be_served(model_type, ranks, words):
    config = AutoConfig.for_model(model_type).to_dict()
    assert isinstance(read_model(config), Fallback)
    why = survey.refusal_of(config, ranks)
    assert words in why if words else why == ""


def test_two_shards_under_the_runner(tmp_path):
    with engine(save_family(tmp_path, "olmo2", max_position_embeddings=1024), tp=2) as running:
        assert_serves_like_transformers(running)


def test_through_the_mesh_with_a_notice(tmp_path):
    model = save_family(tmp_path, "olmo2", max_position_embeddings=1024)
    with serving(model) as mesh:
        assert "Olmo2ForCausalLM runs through transformers' own class" in mesh.serve.log
        assert mesh.group().ranks[0].backend == "transformers"
        check_random_prompts(mesh, model)


def test_a_refusal_comes_before_the_weights_download(model_copy, tmp_path):
    edit_config(model_copy, model_type="novel", architectures=["NovelLM"], auto_map={"a": "b.C"})
    with hub_with(model_copy) as (address, sent), Mesh() as mesh:
        flags = map("--{}={}".format, ["port", "grpc-port", "scheduler-port"], mesh.ports)
        variables = {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_ENDPOINT": address}
        words = refusal("serve", NAME, *flags, env=variables)
    assert "NovelLM cannot be served" in words
    assert "own code is never run" in words
    assert "config.json" in sent
    assert "model.safetensors" not in sent
