"""Each family's slices against transformers, on the back ends that run on a CPU."""

import json
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file

from shardmesh_models import families
from shardmesh_models.checkpoints.tensors import read_checkpoint
from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import read_object
from shardmesh_models.memory import weight_bytes
from shardmesh_models.pieces import layer_pieces
from shardmesh_models.sharding import Shard
from shardmesh_models.specs.architecture import Architecture
from shardmesh_worker.backends.cpu import CpuBackend
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.model.decoder import Decoder
from shardmesh_worker.progress import Progress
from shardmesh_worker.weights.reader import RandomWeights
from tests.support.downloads import downloaded
from tests.support.families import FAMILIES, SHAPE, save_family
from tests.support.oracle import PROMISED, all_logits
from tests.support.pooling import ENCODERS
from tests.support.quantized import save_quantized
from tests.support.threads import (
    STEPS,
    TOKENS,
    assert_like_transformers,
    decoder_of,
    log_probabilities,
    on_ranks,
)

BACKENDS = {
    "cpu": lambda dtype: CpuBackend(1, dtype=getattr(torch, dtype)),
    "reference": lambda _: ReferenceBackend(torch.device("cpu")),
}


def run(folder, shards=1, backend="cpu", steps=STEPS, dtype="float32"):
    def work(group):
        return log_probabilities(decoder_of(folder, BACKENDS[backend](dtype), group, dtype), steps)

    return on_ranks(shards, work)


def architecture(folder):
    return Architecture.from_config(read_object(folder / "config.json"))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return request.param, save_family(tmp_path_factory.mktemp(request.param), request.param)


def test_every_family_has_a_case():
    with_images = {"mllama_text_model", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
    others = {*with_images, *ENCODERS, "kimi_k2"}  # the last is V3 by another name
    assert set(families.FAMILIES) - set(FAMILIES) == others


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shards", [1, 3])
def test_prefill_and_decode_match_transformers(family, shards, backend):
    assert_like_transformers(family[1], run(family[1], shards, backend))


def test_int16_arithmetic_keeps_the_promise(family):
    """Where a random indexer has a near tie, any rounding may change its choice."""
    name, folder = family
    errors = [
        (rows - all_logits(folder, tuple(tokens.tolist()), 0, PROMISED).log_softmax(-1)).abs()
        for tokens, rows in zip(TOKENS, run(folder, dtype="float16"), strict=True)
    ]
    by_token = torch.cat(errors).amax(1)
    assert by_token.quantile(0.8 if "index_topk" in FAMILIES[name] else 1) <= PROMISED


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_chunks_and_company_change_no_bit(family, dtype):
    whole, singly = (run(family[1], steps=one, dtype=dtype) for one in (STEPS, [(1, 1)] * 26))
    for ours, again in zip(whole, singly, strict=True):
        assert torch.equal(ours[:26], again)


def test_a_config_in_the_old_words_is_the_same_model(family):
    """The settings as they were given, without the defaults and lists that transformers adds."""
    name, folder = family
    own_words = families.FAMILIES[name].spells
    old = {own_words.get(key, key): value for key, value in SHAPE.items()} | FAMILIES[name]
    assert Architecture.from_config(old | {"model_type": name}) == architecture(folder)


def test_the_plan_counts_every_stored_weight(family):
    stored = sum(one.nbytes for one in load_file(family[1] / "model.safetensors").values())
    if family[0] == "gemma4_text":  # where values are keys, a rank holds that matrix twice
        stored += 2 * 24 * SHAPE["hidden_size"]
    assert weight_bytes(Shard(architecture(family[1]), 0, 1), 2) == stored


def test_long_rope_factors_come_with_a_longer_context(tmp_path):
    config = read_object(save_family(tmp_path, "phi3") / "config.json")
    short, long = (Architecture.from_config(config, length) for length in (None, 129))
    assert (short.context_length, long.context_length) == (128, 512)
    assert [model.layers[0].mixer.attention.rope.frequencies[0] for model in (short, long)] == [
        1,
        0.5,
    ]


@pytest.mark.parametrize("form", ["one file", "two files", "before torch 1.6"])
def test_bin_checkpoints_without_their_prefix(tmp_path, form):
    expected = run(save_family(tmp_path, "opt"), 2)
    weights = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    files = ["a.bin", "b.bin"] if form == "two files" else ["pytorch_model.bin"]
    places = {name: files[index % len(files)] for index, name in enumerate(weights)}
    for file in files:
        mine = {
            name.removeprefix("model."): weights[name] for name in weights if places[name] == file
        }
        torch.save(mine, tmp_path / file, _use_new_zipfile_serialization=form != "before torch 1.6")
    if len(files) > 1:
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert all(map(torch.equal, run(tmp_path, 2), expected))


def test_a_bin_file_that_would_run_code_is_refused(model_copy):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(model_copy / "made"),)

    (model_copy / "model.safetensors").unlink()
    file = model_copy / "pytorch_model.bin"
    for write in (
        lambda: torch.save({"a": Call()}, file),
        lambda: file.write_bytes(pickle.dumps(Call())),
    ):
        write()
        with pytest.raises(ModelError, match=r"more than weights: it names 'posix\.mkdir'"):
            read_checkpoint(model_copy, architecture(model_copy))
    assert not (model_copy / "made").exists()
    torch.save({"a": torch.zeros(1000)}, file)
    os.truncate(file, 2000)
    with pytest.raises(ModelError, match="not a whole PyTorch checkpoint"):
        read_checkpoint(model_copy, architecture(model_copy))


@pytest.mark.parametrize(
    ("model_type", "method", "group_size", "settings"),
    [
        ("qwen2", "awq", 32, {}),
        ("cohere", "awq", 16, {"version": "GEMM"}),
        ("mixtral", "awq", 32, {}),
        ("llama", "gptq", 32, {"order": "shared"}),
        ("phi3", "gptq", 32, {"order": "shared", "checkpoint_format": "gptq_v2"}),
        ("mistral", "gptq", 16, {"order": "own"}),
        ("opt", "gptq", -1, {}),
    ],
    ids=str,
)
def test_four_bit_checkpoints_match_their_widened_weights(
    tmp_path, model_type, method, group_size, settings
):
    width = {"ffn_dim" if model_type == "opt" else "intermediate_size": 128}
    source = save_family(tmp_path / "source", model_type, **width)
    packed, wide = save_quantized(source, tmp_path, method, group_size, **settings)
    for shards, backend in [(1, "cpu"), (3, "cpu"), (3, "reference")]:
        assert_like_transformers(wide, run(packed, shards, backend))
    assert all(map(torch.equal, *(run(packed, shards, dtype="float16") for shards in (1, 3))))
    if group_size > 0:
        shares = [Shard(architecture(packed), rank, 3).mlp(128) for rank in range(3)]
        assert all(share.start % group_size == 0 for share in shares)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("distilbert/distilgpt2", "float32"), ("HuggingFaceTB/SmolLM2-360M-Instruct", "bfloat16")],
)
def test_real_weights(name, dtype):
    folder = downloaded(name)
    assert_like_transformers(folder, run(folder, 3, dtype=dtype), PROMISED)


def test_random_weights_leave_a_four_bit_moes_router_plain(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_moe", intermediate_size=96)
    model = architecture(save_quantized(source, tmp_path, "gptq", 8)[0])
    shard, cpu = Shard(model, 0, 1), torch.device("cpu")
    reader = RandomWeights(shard, "float16", cpu, lambda _: None)
    Decoder(reader, ReferenceBackend(cpu), SingleRank(), Progress.create())
    router = layer_pieces(shard, 0)["router"].under("layers.0.")
    assert reader.linear(router).matrix.weights.shape == (6, SHAPE["hidden_size"])
