"""No rank mixes devices, reads the GPU or compiles a kernel late, from its warm-up to its steps."""

import pytest
import torch

from shardmesh_models import families
from shardmesh_protos.v1.tokens_pb2 import ImageInput
from shardmesh_worker.backends.cuda import backend, linear
from shardmesh_worker.backends.cuda.matmul import Gate
from shardmesh_worker.backends.cuda.operations import Operation, Operations
from shardmesh_worker.model.block import Block
from shardmesh_worker.model.fallback.model import FallbackModel
from shardmesh_worker.multimodal.qwen import QwenEncoder
from tests.fake_cuda.fake_rank import DEVICE
from tests.fake_cuda.fake_tensors import HostRead, MixedDevices
from tests.gpu.layers import few_layers
from tests.support import images
from tests.support.families import FAMILIES, save_family
from tests.support.mtp import save_with_head
from tests.support.pooling import ENCODERS, save_reranker, save_transformer
from tests.support.quantized import save_quantized
from tests.support.qwen_vl import QWEN_VL, save_qwen_vl
from tests.support.scaled import save_fp8, save_mxfp4

BATCH_SIZES, PROMPT_SIZES = 3, 4
WITH_IMAGES = {"idefics3": images.save_idefics3, "mllama": images.save_mllama}


def assert_serves_with_graphs(rank, folder, images=(), **settings):
    ready = rank.start(folder, **settings)
    assert ready.backend.startswith("cuda")
    assert [one.message for one in ready.diagnoses] == []
    # A last stage has further graphs to sample. All are captured first to measure their memory.
    assert rank.driver.graphs == 2 * (BATCH_SIZES * (1 + rank.stage.is_last) + PROMPT_SIZES)
    rank.serve(images)


def test_every_family_is_tried():
    tried = {*FAMILIES, *ENCODERS, *map(families.WRAPPERS.get, [*WITH_IMAGES, *QWEN_VL])}
    assert set(families.FAMILIES) - tried == {"kimi_k2"}
    assert families.FAMILIES["kimi_k2"] is families.FAMILIES["deepseek_v3"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(rank, tmp_path, family):
    assert_serves_with_graphs(rank, save_family(tmp_path, family, **few_layers(family, 2)))


@pytest.mark.parametrize(
    ("family", "save"), [("roberta", save_transformer), ("bert", save_reranker)]
)
def test_an_encoder(rank, tmp_path, family, save):
    assert not rank.start(save(tmp_path, family, num_hidden_layers=1)).diagnoses
    assert rank.driver.graphs == 2 * PROMPT_SIZES
    assert len(rank.pool().token_ids) == 1


def test_random_weights_are_made_on_the_gpu(rank, tmp_path, every_kernel, monkeypatch):
    """Cohere's rows are reordered as they load, and 4-bit weights are cut on the host."""
    folders = save_family(tmp_path, "cohere", num_hidden_layers=1), every_kernel
    on_the_host = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda *_: on_the_host())  # CUDA's needs a driver
    for folder in folders:
        assert not rank.start(folder, dummy_weights=True, enforce_eager=True).diagnoses


@pytest.mark.parametrize("family", WITH_IMAGES)
def test_a_family_that_takes_images(rank, tmp_path, family):
    image = ImageInput(data=images.noise(30, 20), starts=[1], tile_tokens=9)
    assert_serves_with_graphs(rank, WITH_IMAGES[family](tmp_path), [image])


@pytest.mark.parametrize("family", [one for one in QWEN_VL if one != "qwen3_5_moe"])
def test_a_family_with_mrope(rank, tmp_path, monkeypatch, family):
    """transformers' encoder reads the image's size back from the GPU, so it cannot run here."""

    def features(encoder, *_):
        return torch.zeros((encoder._levels, 4, 64), dtype=torch.bfloat16, device=DEVICE)

    monkeypatch.setattr(QwenEncoder, "features", features)
    image = ImageInput(data=images.noise(16, 16), starts=[1], tile_tokens=4, columns=2)
    assert_serves_with_graphs(rank, save_qwen_vl(tmp_path, family), [image])


@pytest.mark.parametrize("method", ["ngram", "mtp"])
def test_speculation_on_two_ranks(rank, tmp_path, method):
    folder, _ = save_with_head(tmp_path, "qwen3_5_moe_text")
    rank.start(folder, size=2, draft_tokens=2, mtp=method == "mtp")
    rank.serve()
    assert rank.drafts_alone() == 2


@pytest.mark.parametrize(("family", "launches"), [("llama", [9, 10]), ("qwen3_moe", [13, 14])])
def test_the_launches_of_a_layer_for_one_row_and_for_several(rank, tmp_path, family, launches):
    def of_a_model(layers):
        sizes = {"num_hidden_layers": layers, "intermediate_size": 64, "mlp_only_layers": []}
        rank.start(save_family(tmp_path / str(layers), family, **sizes))
        return [rank.launches_to_decode(rows) for rows in (1, 4)]

    assert [two - one for one, two in zip(of_a_model(1), of_a_model(2), strict=True)] == launches


def test_several_block_tables(rank, tmp_path):
    assert_serves_with_graphs(rank, save_family(tmp_path, "gemma2"), kv_windows=[0, 19, 19])


def test_awq(rank, tmp_path):
    source = save_family(tmp_path / "source", "llama", intermediate_size=64, num_hidden_layers=1)
    assert_serves_with_graphs(rank, save_quantized(source, tmp_path, "awq", 32)[0])
    assert rank.driver.calls["multiply"]


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("deepseek_v32", lambda source: save_fp8(source, (4, 8))), ("gpt_oss", save_mxfp4)],
    ids=["fp8", "mxfp4"],
)
def test_some_quantized_experts_and_an_fp8_cache(rank, tmp_path, family, quantize):
    source = save_family(tmp_path / "source", family, intermediate_size=64, **few_layers(family, 1))
    settings = {"fp8_cache": True, "expert_parallel": True}
    assert_serves_with_graphs(rank, quantize(source)[0], number=1, size=4, **settings)
    assert rank.driver.calls["multiply"]


@pytest.mark.parametrize("number", [0, 1])
def test_per_layer_embeddings_in_a_pipeline(rank, tmp_path, number):
    folder = save_family(tmp_path, "gemma4_text")
    assert_serves_with_graphs(rank, folder, number=number, size=2, stage_layers=[1, 4])


def test_gptq_experts_with_act_order_and_an_adapter(rank, every_kernel):
    assert_serves_with_graphs(rank, every_kernel, lora_slots=2, lora_rank=4, lora_experts=True)
    ones = torch.ones(64).numpy().tobytes()
    module = {"module": "layers.0.self_attn.q_proj", "dtype": "float32"}
    rank.load_adapter(module | {"rank": 1, "scale": 1, "a": ones, "b": ones})
    others = {"score_tokens", "choose_tokens", *Operation.RECURRENCE.kernels}
    assert set(rank.driver.calls) == {name for one in Operation for name in one.kernels} - others


@pytest.mark.parametrize("number", [0, 1])
def test_a_rank_of_two(rank, llama, number):
    assert_serves_with_graphs(rank, llama, number=number, size=2)
    assert rank.driver.calls["all_reduce"]


@pytest.mark.parametrize(("number", "size"), [(0, 3), (1, 3), (2, 3), (0, 6), (3, 6), (5, 6)])
def test_a_rank_of_a_pipeline(rank, tmp_path, number, size):
    folder = save_family(tmp_path, "gpt2")
    assert_serves_with_graphs(rank, folder, number=number, size=size, stage_layers=[1, 1, 1])
    assert bool(rank.driver.calls["isend"]) != rank.stage.is_last
    assert bool(rank.driver.calls["recv"]) != rank.stage.is_first


@pytest.mark.parametrize(("capability", "is_turing"), [((7, 5), True), ((8, 0), False)])
def test_turing_gets_float16_and_a_warning(rank, llama, caplog, capability, is_turing):
    rank.driver.capability = capability
    assert rank.start(llama, dtype="auto").backend == "cuda (float16)"
    assert ("Fake GPU (sm_75, driver" in caplog.text) == is_turing
    assert ("no tensor-core instruction" in caplog.text) == is_turing


def replace_from_the_start(monkeypatch, operations):
    def replaced():
        switches = Operations()
        switches.replaced.update(operations)
        return switches

    monkeypatch.setattr(backend, "Operations", replaced)


def test_the_reference_versions_that_claim_to_fit_graphs_do(rank, every_kernel, monkeypatch):
    replace_from_the_start(monkeypatch, [one for one in Operation if one.reference_fits_graphs])
    assert_serves_with_graphs(rank, every_kernel)
    assert not rank.driver.calls["add_norm"]


def test_all_reference_versions_serve_and_attention_gets_memory(rank, every_kernel, monkeypatch):
    settings = {"max_kv_tokens": 2**40, "enforce_eager": True}
    plain = rank.start(every_kernel, **settings)
    rank.driver.calls.clear()
    replace_from_the_start(monkeypatch, Operation)
    with rank.tensors.reading():
        ready = rank.start(every_kernel, **settings)
        rank.serve()
    assert not rank.driver.calls
    assert (plain.kv_blocks - ready.kv_blocks) * ready.kv_block_bytes >= 511 * 2**20


def test_the_states_that_roll_drafts_back_are_counted_once(rank, tmp_path):
    """The warm-up holds them while it measures, and the fake driver reports nothing as taken."""
    folder = save_family(tmp_path, "qwen3_5_text", **few_layers("qwen3_5_text", 2))
    settings = {"max_kv_tokens": 2**40, "enforce_eager": True}
    plain, drafting = (rank.start(folder, draft_tokens=count, **settings) for count in (0, 1))
    assert plain.kv_blocks == drafting.kv_blocks


def test_the_reference_back_end_keeps_memory_for_attention(rank, tmp_path):
    with rank.tensors.reading():
        ready = rank.start(
            save_family(tmp_path, "gemma2"), backend="reference", max_kv_tokens=2**40
        )
        rank.serve()
    margin, step, attention = 0.25, 2, 0.5
    left = 0.9 * 80 - margin - step - attention
    assert ready.kv_blocks * ready.kv_block_bytes / 2**30 == pytest.approx(left, abs=0.01)


def test_the_transformers_fallback(rank, tmp_path, monkeypatch):
    def move(model, _):  # a real parameter cannot be given fake data
        for module in model._model.modules():
            for name, one in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(one.to(DEVICE, torch.bfloat16), False))
            for name, one in list(module.named_buffers(recurse=False)):
                setattr(module, name, one.to(DEVICE))

    monkeypatch.setattr(FallbackModel, "_take_slices", move)
    with rank.tensors.reading():
        assert (
            rank.start(save_family(tmp_path, "olmo2", num_hidden_layers=1)).backend
            == "transformers"
        )
        rank.serve()


MISTAKES = {
    "a sum with the host's tensor": (MixedDevices, lambda x: x + torch.ones(x.shape[1])),
    "a kernel with the host's tensor": (
        MixedDevices,
        lambda x: linear._activated(torch.ones(1, 2), Gate("silu", True)),
    ),
    "an upload inside a graph": (MixedDevices, lambda x: torch.tensor([1], device=x.device)),
    "a list as an index inside a graph": (MixedDevices, lambda x: x[[0]]),
    "a number": (HostRead, lambda x: float(x.sum())),
    "a condition": (HostRead, lambda x: bool(x.any())),
    "a list": (HostRead, lambda x: x.tolist()),
    "a copy": (HostRead, lambda x: x.cpu()),
    "a size that depends on values": (HostRead, lambda x: x[x > 0]),
    "a wait inside a graph": (HostRead, lambda x: torch.cuda.synchronize()),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_a_layer_is_found(rank, llama, monkeypatch, mistake):
    (error, commit), run = MISTAKES[mistake], Block.__call__

    def run_badly(block, x, *others):
        commit(x)
        return run(block, x, *others)

    monkeypatch.setattr(Block, "__call__", run_badly)
    with pytest.raises(error, match="captured" if "graph" in mistake else None):
        rank.start(llama)
