"""Checkpoints as trainers and converters leave them."""

import asyncio
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardmesh_models.checkpoints.files import files_read_by
from shardmesh_models.checkpoints.names import own_name
from shardmesh_models.checkpoints.sources import find_small_files, stored_dtype
from shardmesh_models.checkpoints.tensors import read_checkpoint
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.pieces import layer_pieces
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.fallback import read_model
from shardmesh_protos.v1.membership_pb2 import ModelSource
from shardmesh_worker.agent.model_copy import ModelCopy
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.weights.reader import StoredWeights
from tests.support.checkpoints import edit_config
from tests.support.families import save_family
from tests.support.hub import save_in_shards
from tests.support.scaled import save_mxfp4
from tests.support.threads import assert_like_transformers, decoder_of, log_probabilities

INDEX = "model.safetensors.index.json"


def model_in(folder):
    return read_model(read_object(folder / "config.json"))


def rewrite(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: one.clone() for name, one in change(load_file(file)).items()}
    save_file(tensors, file)


def rename(folder, new_name):
    rewrite(folder, lambda tensors: {new_name(name): one for name, one in tensors.items()})


def assert_serves_as(original, folder):
    decoder = decoder_of(folder, ReferenceBackend(torch.device("cpu")), SingleRank())
    assert_like_transformers(original, log_probabilities(decoder))


def warnings_of(folder, caplog):
    """What a worker logs as it looks at the folder for two groups in turn."""

    async def inspect_twice():
        source = ModelSource(location=str(folder), config_json=(folder / "config.json").read_text())
        copy = ModelCopy(source, None, lambda _: None)
        for _ in range(2):
            assert not (await copy.inspect(with_hashes=False)).error

    asyncio.run(inspect_twice())
    return [one.getMessage() for one in caplog.records if one.levelname == "WARNING"]


def test_a_tied_model_that_stores_only_its_head(tied_model, model_copy, tmp_path):
    rename(model_copy, lambda name: name.replace("model.embed_tokens", "lm_head"))
    assert_serves_as(tied_model, model_copy)
    folder = save_in_shards(model_copy, tmp_path / "shards", max_shard_size=1)
    first = Shard(model_in(folder), 0, 1, range(1))
    stored = read_checkpoint(folder, first.model, files_read_by([first], folder / INDEX))
    assert stored["embed_tokens.weight"].key == "lm_head.weight"


def test_a_stage_finds_its_quantized_experts_in_its_own_files(tmp_path):
    packed, _ = save_mxfp4(save_family(tmp_path / "source", "gpt_oss", intermediate_size=64))
    folder = save_in_shards(packed, tmp_path / "shards", max_shard_size=1)
    stage = Shard(model_in(folder), 0, 1, range(1, 2))
    readers = [
        StoredWeights(stage, folder, "float32", lambda _: None, files)
        for files in (files_read_by([stage], folder / INDEX), ())
    ]
    piece = layer_pieces(stage, 1)["expert_up"].under("layers.1.", 4)
    assert torch.equal(*(reader.widened(piece) for reader in readers))
    assert all(name.startswith("layers.1.") for name in readers[0].shapes)


@pytest.mark.parametrize(
    "wrapped",
    [
        "_orig_mod.{}".format,
        "module._orig_mod.{}".format,
        "pretrained_model.{}".format,
        lambda name: (
            "_fsdp_wrapped_module."
            + name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp.")
        ),
    ],
    ids=["compile", "ddp", "trl", "fsdp"],
)
def test_a_wrappers_prefix(tied_model, model_copy, wrapped):
    rename(model_copy, wrapped)
    assert_serves_as(tied_model, model_copy)


def test_a_value_head_is_left_out_with_one_notice(tied_model, model_copy, caplog):
    head = {"v_head.summary.weight": torch.ones(1, 72), "v_head.summary.bias": torch.ones(1)}
    rewrite(model_copy, lambda tensors: tensors | head)
    assert_serves_as(tied_model, model_copy)
    (notice,) = warnings_of(model_copy, caplog)
    assert "value head (v_head.summary." in notice


def test_a_bin_file_beside_an_unrelated_safetensors_file(tied_model, model_copy, caplog):
    torch.save(load_file(model_copy / "model.safetensors"), model_copy / "pytorch_model.bin")
    (model_copy / "model.safetensors").unlink()
    save_file({"lora": torch.ones(2)}, model_copy / "adapter_model.safetensors")
    assert_serves_as(tied_model, model_copy)
    (notice,) = warnings_of(model_copy, caplog)
    assert "from pytorch_model.bin. adapter_model.safetensors is not used" in notice


def test_shards_beside_a_single_file_get_a_warning(tied_model, tmp_path, caplog):
    folder = save_in_shards(tied_model, tmp_path / "shards")
    assert warnings_of(folder, caplog) == []
    shutil.copy(tied_model / "model.safetensors", folder)
    (warning,) = warnings_of(folder, caplog)
    assert f"both model.safetensors and {INDEX}" in warning


def test_an_index_of_the_single_file_gets_none(model_copy, caplog):
    places = dict.fromkeys(load_file(model_copy / "model.safetensors"), "model.safetensors")
    (model_copy / INDEX).write_text(json.dumps({"weight_map": places}))
    assert warnings_of(model_copy, caplog) == []


def test_a_folder_without_weights_has_no_stored_type(tied_model, tmp_path):
    folder, model = save_in_shards(tied_model, tmp_path / "shards"), model_in(tied_model)
    assert stored_dtype(find_small_files(str(folder), None), model) == "bfloat16"
    for pattern in ("*.safetensors", INDEX):
        for file in folder.glob(pattern):
            file.unlink()
        assert stored_dtype(find_small_files(str(folder), None), model) is None


@pytest.mark.parametrize(
    ("family", "count", "name"),
    [
        ("glm4_moe", "num_nextn_predict_layers", "model.layers.3.eh_proj.weight"),
        ("qwen3_5_text", "mtp_num_hidden_layers", "mtp.fc.weight"),
    ],
)
def test_an_mtp_head_is_needed_only_when_it_is_asked_for(tmp_path, family, count, name):
    edit_config(save_family(tmp_path, family), **{count: 1})
    model = model_in(tmp_path)
    without = read_checkpoint(tmp_path, model).keys()
    with pytest.raises(ModelError, match="lack the multi-token prediction head"):
        read_checkpoint(tmp_path, model.served_with(mtp=True))
    rewrite(tmp_path, lambda tensors: tensors | {name: torch.ones(64, 128)})
    assert read_checkpoint(tmp_path, model).keys() == without
    with pytest.raises(ModelError, match="is missing"):
        read_checkpoint(tmp_path, model.served_with(mtp=True))


def test_gemma_4_may_store_keys_and_values_for_layers_that_share_them(tmp_path):
    original = save_family(tmp_path / "original", "gemma4_text")
    folder = shutil.copytree(original, tmp_path / "published")
    parts = ("k_proj", "v_proj", "k_norm")
    spare = {f"model.layers.3.self_attn.{part}.weight": torch.ones(16, 64) for part in parts}
    rewrite(folder, lambda tensors: tensors | spare)
    assert_serves_as(original, folder)


def test_a_wrappers_encoders_count_only_when_they_are_read(model_copy):
    codes, scales = torch.randn(4, 8).to(torch.float8_e4m3fn), torch.tensor([[2.0], [3.0]])
    encoders = {
        "audio_tower.fc.weight_packed": torch.ones(3, dtype=torch.uint8),
        "vision_tower.bare.weight": codes,
        "vision_tower.fc.weight": codes,
        "vision_tower.fc.weight_scale_inv": scales,
    }
    rewrite(model_copy, lambda tensors: tensors | encoders)
    described = {"quant_method": "fp8", "weight_block_size": [2, 8]}
    text = read_object(model_copy / "config.json") | {"quantization_config": described}
    shard = Shard(read_model({"model_type": "llava", "text_config": text}), 0, 1)
    reader = StoredWeights(shard, model_copy, "float32", lambda _: None)
    widened = reader.whole("vision_tower.fc.weight", codes.shape)
    assert torch.equal(widened, codes.float() * scales.repeat_interleave(2, 0))
    with pytest.raises(ModelError, match="is quantized, and has no scales"):
        reader.whole("vision_tower.bare.weight", codes.shape)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("layers.0.mlp.experts.up_proj.12.weight", "layers.0.mlp.experts.12.up_proj.weight"),
        ("layers.0.moe.experts.3.up_proj.weight", "layers.0.experts.3.up_proj.weight"),
    ],
)
def test_modelopts_names_for_experts(key, name):
    assert own_name(f"model.language_model.{key}") == name


def test_a_header_whose_tensor_does_not_fill_its_bytes_is_refused(model_copy):
    file = model_copy / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"shape":[72]', b'"shape":[71]', 1))
    with pytest.raises(ModelError, match="is not a safetensors file"):
        read_checkpoint(model_copy, model_in(model_copy))
