"""LoRA's kernels, and whole ranks with adapters or an encoder, inside graphs and outside."""

import contextlib
import gc

import pytest
import torch
import triton

from shardmesh_models.sharding import Heads
from shardmesh_worker.backends.cuda import layer_comparisons
from shardmesh_worker.backends.cuda.lora import Variant
from shardmesh_worker.backends.interface import LoraShape
from tests.gpu.device import DEVICE, FULL_SIZE, HALF_TYPES, backend
from tests.gpu.near_ties import WITHOUT_TIES
from tests.support.adapters import save_by_hand
from tests.support.attention import attention_of
from tests.support.engine import ask, engine, pooled
from tests.support.families import save_family
from tests.support.oracle import PROMISED, assert_matches_transformers, random_prompts
from tests.support.pooling import (
    assert_same_embeddings,
    save_transformer,
    their_means,
)
from tests.support.quantized import save_quantized

PROMPTS = random_prompts((1, 17, 50) if FULL_SIZE else (5,))
_LAYERS = {"num_hidden_layers": 2 if FULL_SIZE else 1}
_SIZES = {"max_num_seqs": 12, "max_num_batched_tokens": 64, "max_model_len": 64}
if not FULL_SIZE:
    _SIZES = {"max_num_seqs": 3, "max_num_batched_tokens": 12, "max_model_len": 12}


@contextlib.contextmanager
def on_the_device(model, **flags):
    gc.collect()  # an earlier test's graphs must not be freed while these live
    flags |= {"backend": "cuda", "kv_cache_memory": "50MiB"} | _SIZES
    with engine(model, device=DEVICE, **flags) as running, triton.knobs.runtime.scope():
        assert not running.ready[0].diagnoses
        compiled = []
        triton.knobs.runtime.jit_post_compile_hook = lambda **what: compiled.append(what["repr"])
        yield running
        assert compiled == []


@pytest.mark.parametrize("dtype", HALF_TYPES, ids=str)
@pytest.mark.parametrize(
    ("rank", "inputs", "outputs"),
    [(3, 101, (72,)), (40, 300, (130, 7, 24)), *[(64, 14_336, (4096, 1024, 1024))] * FULL_SIZE],
    ids=str,
)
@pytest.mark.parametrize("routing", [(0, 1), (3, 3), (64, 1)][: 2 + FULL_SIZE], ids=str)
def test_the_kernels_match_the_reference(rank, inputs, outputs, dtype, routing):
    columns = tuple(sum(outputs[:at]) + 3 * at for at in range(len(outputs)))
    widths = inputs + 3, columns[-1] + outputs[-1]
    variant = Variant(LoraShape(inputs, outputs), *widths, columns, dtype, *routing)
    layer_comparisons.compare_lora(backend(dtype), rank, variant)


def test_attention_that_sees_later_tokens_matches_the_reference():
    layer = attention_of(32)._replace(is_causal=False)
    layer_comparisons.compare_attention(backend(torch.float16), Heads(range(2), 1, 32), layer)


@pytest.mark.parametrize(
    "kind", ["graphs", "four bits", "eager", "drafts", "experts"][: 5 if FULL_SIZE else 1]
)
def test_two_adapters_and_the_base_model_share_a_batch(tmp_path, kind):
    family, settings = "llama", {"intermediate_size": 96}
    if kind == "experts":  # all are chosen, so that no near tie decides which
        family, settings = "deepseek_v3", WITHOUT_TIES["deepseek_v3"]
    base = wide = save_family(tmp_path / "base", family, **settings | _LAYERS)
    if kind == "four bits":
        base, wide = save_quantized(base, tmp_path, "gptq", 32, "own")
    models = {"": wide}
    for name, rank, targets in [("a", 16, r"(_proj|\.gate)"), ("b", 3, "[vp]_proj")]:
        models[name] = save_by_hand(wide, tmp_path / name, rank, targets)
    flags = {"enforce_eager": kind == "eager", "speculative_method": "ngram" * (kind == "drafts")}
    modules = f"a={tmp_path / 'a'},b={tmp_path / 'b'}"
    asked = [(prompt, name) for prompt in PROMPTS for name in models]
    with on_the_device(base, lora_modules=modules, **{k: v for k, v in flags.items() if v}) as on:
        replies = on.generate(*(ask(one, 4, adapter=name, logprobs=3) for one, name in asked))
    for (prompt, name), reply in zip(asked, replies, strict=True):
        assert_matches_transformers(models[name], prompt, reply, PROMISED)


@pytest.mark.parametrize("family", ["roberta", "bert"][: 1 + FULL_SIZE])
def test_an_encoder_matches_transformers(tmp_path, family):
    prompts = [*PROMPTS, [5, 1, 9]]
    with on_the_device(save_transformer(tmp_path, family, **_LAYERS), dtype="auto") as running:
        assert_same_embeddings(pooled(running, prompts), their_means(tmp_path, prompts))
