import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from shardmesh_models.checkpoints.tensors import read_checkpoint
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.settings import EngineSettings
from tests.support.checkpoints import edit_config


def architecture(folder):
    return Architecture.from_config(read_object(folder / "config.json"))


@pytest.mark.parametrize("size", range(1, 10))
def test_shards_hold_everything_once_and_the_kv_heads_that_they_read(tied_model, size):
    model = architecture(tied_model)
    shards = [Shard(model, rank, size) for rank in range(size)]
    assert [head for shard in shards for head in shard.heads.queries] == list(range(9))
    assert [column for shard in shards for column in shard.mlp(101)] == list(range(101))
    assert [token for shard in shards for token in shard.part(331)] == list(range(331))
    for shard in shards:
        assert set(shard.heads.kvs) == {head // 3 for head in shard.heads.queries}
        assert len(shard.mlp(101)) <= 101 // size + 1


def test_llama3_rope_as_older_configs_spell_it(tied_model):
    config = read_object(tied_model / "config.json") | {"head_dim": 128, "rope_theta": 500_000.0}
    del config["rope_parameters"]
    config["rope_scaling"] = {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    ours = Architecture.from_config(config).layers[0].mixer.attention.rope.frequencies
    theirs = LlamaRotaryEmbedding(LlamaConfig(**config)).inv_freq
    assert ours == pytest.approx(theirs.tolist(), rel=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": "72"}, "hidden_size must be a positive number"),
        ({"vocab_size": None}, "vocab_size must be"),
        ({"num_key_value_heads": 4}, "must be a multiple"),
        ({"tie_word_embeddings": "false"}, "must be true or false"),
        ({"hidden_act": "mish"}, "'mish' is not built in"),
        ({"rope_scaling": {"type": "novel"}}, "'novel' is not built in"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized by 'hqq'"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "with 8 bits"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "common format"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
        ({"num_hidden_layers": 2}, r"layers\.2\..* is left over"),
        ({"intermediate_size": 100}, r"has shape \(72, 101\) instead of \(72, 100\)"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_served_says_why(model_copy, changes, words):
    edit_config(model_copy, **changes)
    with pytest.raises(ModelError, match=words):
        read_checkpoint(model_copy, architecture(model_copy))


def test_weights_that_cannot_be_served_say_why(model_copy):
    file, model = model_copy / "model.safetensors", architecture(model_copy)
    integers = {name: tensor.to(torch.int8) for name, tensor in load_file(file).items()}
    save_file(integers, file)
    with pytest.raises(ModelError, match="unsupported type int8"):
        read_checkpoint(model_copy, model)
    file.write_text("version 1\noid sha256:abc\nsize 269060552\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        read_checkpoint(model_copy, model)
    file.rename(model_copy / "model.h5")
    with pytest.raises(ModelError, match=r"no \.safetensors files"):
        read_checkpoint(model_copy, model)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_whose_files_an_editor_saved_is_the_same_model(model_copy, encoding):
    clean = describe_model(str(model_copy), EngineSettings())
    for file in [*model_copy.glob("*.json"), model_copy / "chat_template.jinja"]:
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert describe_model(str(model_copy), EngineSettings()) == clean


def test_broken_json_names_its_file_and_line(model_copy):
    (model_copy / "generation_config.json").write_text(json.dumps({"a": 1}, indent=1)[:-2] + ",\n}")
    with pytest.raises(ModelError, match=r"generation_config\.json is not valid JSON.*line"):
        describe_model(str(model_copy), EngineSettings())
