"""The comparison of kernels with the reference at warm-up, with each kernel broken in turn."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardmesh_common.errors import DiagnosedError
from shardmesh_models.sharding import Heads, Indexer, LatentHeads, StateHeads
from shardmesh_worker.backends.cuda import comparisons, layer_comparisons
from shardmesh_worker.backends.cuda.attention import PagedAttention
from shardmesh_worker.backends.cuda.gpu import GpuProperties
from shardmesh_worker.backends.cuda.kernel_check import agree_on_replacements, check_kernels
from shardmesh_worker.backends.cuda.linear import CudaLinear
from shardmesh_worker.backends.cuda.moe import _Experts
from shardmesh_worker.backends.cuda.operations import Operation
from shardmesh_worker.distributed.collectives import SingleRank
from shardmesh_worker.distributed.stage import Stage
from shardmesh_worker.progress import Progress
from tests.gpu.device import AMPERE, DEVICE, FULL_SIZE, HALF_TYPES, ON_GPU, backend
from tests.gpu.layers import few_layers, kernel_names, with_mrope
from tests.gpu.meshes import VISIBLE_GPUS, launch
from tests.support.attention import attention_of
from tests.support.families import FAMILIES, save_family
from tests.support.mesh import Mesh, greedy
from tests.support.oracle import PROMISED, assert_matches_transformers
from tests.support.quantized import save_quantized
from tests.support.sabotage import Sabotage
from tests.support.sabotage.broken_kernels import (
    KERNELS,
    break_kernel,
    not_a_number,
    slightly_wrong,
    too_large_to_launch,
)
from tests.support.threads import (
    assert_like_transformers,
    decoder_of,
    log_probabilities,
    on_ranks,
)

HALF = HALF_TYPES[-1]  # the least exact type of this device
# The interpreter runs a program for each head, and for each tile of a matrix.
SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
OTHER_MODELS = {
    "gate": "deepseek_v32",  # experts apply their activation in the matmul
    **dict.fromkeys(["score_tokens", "choose_tokens"], "deepseek_v32"),
    **dict.fromkeys(["convolve", "scan", "scan_chunks"], "qwen3_5_text"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has all kernels but those of OTHER_MODELS. Its 4-bit weights, and the same widened."""
    folder = tmp_path_factory.mktemp("every kernel")
    # All experts are chosen, so that no near tie decides which.
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    source = save_family(folder / "source", "qwen3_moe", **SMALL, **experts, mlp_only_layers=[])
    return save_quantized(source, folder, "gptq", 32, order="own")


@pytest.fixture(scope="module")
def other_models(tmp_path_factory):
    settings = {
        "deepseek_v32": {"num_hidden_layers": 1, "index_topk": 60},
        "qwen3_5_text": few_layers("qwen3_5_text", 2)
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    }
    return {
        family: save_family(tmp_path_factory.mktemp(family), family, **changes)
        for family, changes in settings.items()
    }


@torch.inference_mode()
def checked(folder, dtype, gpu=None, *, has_lora=False):
    on = backend(dtype, gpu=gpu)
    decoder = decoder_of(folder, on, SingleRank(), lora=(2 * has_lora, 4, True))
    return decoder, check_kernels(decoder, on, Progress.create())


def leave_out_the_slow_operations(monkeypatch, but=None):
    if FULL_SIZE:
        return
    for module, operation in (
        (layer_comparisons, Operation.ATTENTION),
        (comparisons, Operation.SAMPLING),
    ):
        if but not in operation.kernels:
            monkeypatch.setattr(module, f"compare_{operation.title}", lambda *_: None)
    if but not in (*Operation.MATMUL.kernels, "gate"):
        for layer in (CudaLinear, _Experts):
            monkeypatch.setattr(layer, "_examples", lambda *_: [])


def test_every_kernel_has_an_operation_and_is_broken_here():
    assert kernel_names() == set(KERNELS) == {name for one in Operation for name in one.kernels}


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("family", FAMILIES if FULL_SIZE else ["gemma2", "gpt2"])
def test_right_kernels_pass(tmp_path, family, dtype):
    decoder, diagnoses = checked(save_family(tmp_path, family, **few_layers(family, 1)), dtype)
    assert diagnoses == []
    assert agree_on_replacements(decoder.backend, Stage(SingleRank()))


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize("value_bytes", [1, 2])
def test_right_kernels_pass_with_sinks_shared_keys_and_an_indexer(dtype, value_bytes):
    on, layer = backend(dtype), with_mrope(attention_of(32, turned=8))
    layer_comparisons.compare_attention(on, Heads(range(2), 2, 32, value_bytes), layer, True, True)
    heads = LatentHeads(
        range(2), 32, 8, Indexer(3, 16, 20) if value_bytes == 2 else None, value_bytes
    )
    layer_comparisons.compare_latent_attention(on, heads, layer)


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
def test_right_matmuls_pass(model, monkeypatch, dtype):
    leave_out_the_slow_operations(monkeypatch, but="multiply")
    assert checked(model[0], dtype)[1] == []


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_wrong_kernel_is_named_and_replaced(model, other_models, monkeypatch, kernel):
    leave_out_the_slow_operations(monkeypatch, but=kernel)
    # Scores that are all a little too small would still be in the right order.
    damage = torch.Tensor.neg_ if kernel == "score_tokens" else slightly_wrong
    break_kernel(kernel, damage, monkeypatch.setattr)
    folder = other_models.get(OTHER_MODELS.get(kernel), model[0])
    gpu, has_lora = AMPERE if kernel == "scan_chunks" else None, kernel in Operation.LORA.kernels
    decoder, diagnoses = checked(folder, HALF, gpu, has_lora=has_lora)
    expected = {one for one in Operation if kernel in one.kernels}
    assert decoder.backend.operations.replaced == expected
    assert len(diagnoses) == len(expected)
    gpu = re.escape(torch.cuda.get_device_name(DEVICE)) if ON_GPU else "the interpreter"
    for diagnosis in diagnoses:
        assert diagnosis.code == "kernel-wrong"
        assert re.search(rf"\b{kernel}\b.* is wrong on {gpu}.* reference ver", diagnosis.message)


def test_with_no_kernel_that_launches_the_model_still_matches_transformers(
    model, other_models, monkeypatch
):
    for kernel in KERNELS:
        break_kernel(kernel, too_large_to_launch, monkeypatch.setattr)
    replaced = set()
    for folder, their_folder in [model, *((one, one) for one in other_models.values())]:
        decoder, diagnoses = checked(folder, torch.float32, has_lora=folder == model[0])
        replaced |= decoder.backend.operations.replaced
        assert all(re.search("cannot run on .*: OutOfResources", one.message) for one in diagnoses)
        with torch.inference_mode():
            ours = log_probabilities(decoder)
        assert_like_transformers(their_folder, ours, PROMISED)
    assert replaced == set(Operation)


@torch.inference_mode()
def test_a_wrong_kernel_that_only_the_draft_model_uses_is_found(model, tmp_path, monkeypatch):
    leave_out_the_slow_operations(monkeypatch)
    break_kernel("sum_experts", slightly_wrong, monkeypatch.setattr)
    on, folders = backend(HALF), (save_family(tmp_path, "llama", **SMALL), model[0])
    dense, draft = (decoder_of(folder, on, SingleRank()) for folder in folders)
    check_kernels(dense, on, Progress.create(), draft)
    assert on.operations.replaced == {Operation.ROUTING}


def test_one_nan_is_enough(model, monkeypatch):
    leave_out_the_slow_operations(monkeypatch)
    break_kernel("add_norm", not_a_number, monkeypatch.setattr)
    (diagnosis,) = checked(model[0], HALF)[1]
    assert "results are not finite" in diagnosis.message


@pytest.mark.parametrize("lost", [{"window": 0}, {"cap": 0}], ids=str)
def test_attention_is_tried_with_its_window_and_its_cap(monkeypatch, lost):
    """The window is longer than the prompt of the comparison, and the cap is Gemma 2's."""

    def build(self, heads, layers, *others):
        real(self, heads, [layer._replace(**lost) for layer in layers], *others)

    real, layer = PagedAttention.__init__, attention_of(32, window=700 if FULL_SIZE else 40, cap=50)
    monkeypatch.setattr(PagedAttention, "__init__", build)
    with pytest.raises(comparisons.Mismatch, match="off by"):
        layer_comparisons.compare_attention(backend(torch.float16), Heads(range(2), 2, 32), layer)


def test_attention_passes_at_the_lengths_of_a_larger_gpu():
    on = backend(HALF, gpu=None if FULL_SIZE else GpuProperties(3, 227 * 1024))
    size = 256 if FULL_SIZE else 32
    layer = attention_of(size, window=4096 if FULL_SIZE else 300, cap=50)
    layer_comparisons.compare_attention(on, Heads(range(1, 3), 3, size), layer)


@pytest.mark.full_size
def test_latent_attention_and_recurrent_layers_pass_at_published_sizes():
    on, layer = backend(HALF), attention_of(64)._replace(scale=192**-0.5)
    heads = LatentHeads(range(16), 512, 64, Indexer(64, 128, 2048), value_bytes=1)
    layer_comparisons.compare_latent_attention(on, heads, layer)
    for state in StateHeads(16, 2, 128, 128, 4, True), StateHeads(8, 8, 128, 64, 4, False):
        layer_comparisons.compare_recurrence(on, state, has_conv_bias=not state.is_delta)


def test_a_kernel_that_leaves_the_gpu_unusable_is_final(model, monkeypatch):
    def refuse(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nMore")

    def use_a_bad_address(_):
        monkeypatch.setattr(torch.Tensor, "cpu", refuse)
        refuse()

    break_kernel("add_norm", use_a_bad_address, monkeypatch.setattr)
    with pytest.raises(DiagnosedError, match=r"kernel-wrong: .*add_norm.*illegal memory") as raised:
        checked(model[0], HALF)
    assert "--backend reference" in raised.value.fix


def test_a_lack_of_memory_is_not_blamed_on_a_kernel(model, monkeypatch):
    def run_out(_):
        raise torch.OutOfMemoryError

    break_kernel("lookup", run_out, monkeypatch.setattr)
    with pytest.raises(torch.OutOfMemoryError):
        checked(model[0], HALF)


@pytest.mark.parametrize("operation", [Operation.NORM, Operation.ATTENTION])
@pytest.mark.parametrize("is_pipeline", [False, True])
def test_a_stage_replaces_the_same_and_all_give_up_graphs_together(operation, is_pipeline):
    def agree(group):
        on = backend(HALF)
        on.operations.replaced |= {operation} if group.rank else set()
        stage = Stage(SingleRank(), group) if is_pipeline else Stage(group)
        return agree_on_replacements(on, stage), on.operations.replaced

    can_capture, replaced = on_ranks(2, agree)
    assert can_capture == (operation is Operation.NORM)
    assert replaced == (set() if is_pipeline else {operation})


def test_a_group_whose_first_rank_has_wrong_kernels_serves_right_answers(tied_model, tmp_path):
    sabotage = Sabotage(tmp_path, kernels=["gate", "attend", "sample_parts"])
    flags = ["--backend=cuda", "--kv-cache-memory=20MiB", "--max-model-len=64"]
    flags += ["--max-num-seqs=4", "--max-num-batched-tokens=6"]
    with Mesh() as mesh:
        mesh.start("scheduler", tied_model, "-tp=2", "--dtype=float32", *flags, **launch())
        mesh.start("router", **launch())
        workers = [  # NCCL lets them share a GPU if it takes them for two hosts
            mesh.start("worker", **launch(VISIBLE_GPUS[:1], NCCL_HOSTID=host, **sabotage.env))
            for host in ("first", "second")
        ]
        mesh.wait_until_ready()
        prompts = [[5], [6, 7, 8], [9, 10]]  # a graph would pad three rows
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = list(
                pool.map(lambda one: mesh.client.generate(one, greedy(3, logprobs=5)), prompts)
            )
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_matches_transformers(tied_model, prompt, reply, PROMISED)
        status = mesh.status()
        assert status.groups[0].epoch == 1
        assert [one.code for one in status.diagnoses] == ["kernel-wrong"] * 3
        for kernel in ("gate", "attend", "sample_parts"):
            assert any(re.match(rf"Rank 0 .*\b{kernel}\b", one.message) for one in status.diagnoses)
        assert not any("has graphs for" in worker.log for worker in workers)
