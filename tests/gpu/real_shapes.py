"""One rank's share of published models, launched through the back end on tensors with no values."""

from typing import NamedTuple

import numpy as np
import torch

from shardmesh_models.sharding import Heads, Indexer, LatentHeads, StateHeads
from shardmesh_models.specs.architecture import LoraLimits
from shardmesh_models.specs.ffns import MoeSpec
from shardmesh_worker.backends.cuda.backend import CudaBackend
from shardmesh_worker.backends.cuda.sampling import TritonSampler
from shardmesh_worker.backends.interface import (
    LoraShape,
    Mlp,
    Norm,
    Recurrence,
    Router,
    Span,
    StateSpan,
)
from shardmesh_worker.backends.reference_lora import HeldFactors
from shardmesh_worker.backends.staging import StepLimits
from shardmesh_worker.weights.eight_bit import EightBit
from shardmesh_worker.weights.four_bit import FourBit
from shardmesh_worker.weights.fp8 import Fp8
from shardmesh_worker.weights.matrix import Dense, Weights
from shardmesh_worker.weights.mxfp4 import Mxfp4
from tests.gpu.layers import with_mrope
from tests.support.attention import attention_of, paged_attention

META = torch.device("meta")
# The types of each format's codes and scales.
_TYPES = {
    FourBit: (torch.uint8, torch.float16),
    EightBit: (torch.int8, torch.float32),
    Fp8: (torch.uint8, torch.float32),
    Mxfp4: (torch.uint8, torch.uint8),
}
_ROWS = 1, 16, 32, 64, 128, 4096
_SPANS = [Span(0, 1, [0]), Span(0, 2, [1])]


class Model(NamedTuple):
    hidden: int
    mlp: int
    vocabulary: int
    heads: Heads | LatentHeads
    attention: dict | None = None
    activation: str = "silu"
    has_layer_norms: bool = False
    has_head_norms: bool = False
    experts: int = 0
    format: type = Dense
    group: int = 0  # of inputs with one scale; 0 is all
    has_act_order: bool = False
    has_sinks: bool = False
    has_mrope: bool = False
    state: StateHeads | None = None
    lora_rank: int = 0
    is_causal: bool = True


_LLAMA_8B = Model(4096, 14_336, 128_256, Heads(range(32), 4, 128))
_DEEPSEEK = Model(
    7168,
    2048,
    129_280,
    LatentHeads(range(128), 512, 64, Indexer(64, 128, 2048)),
    experts=256,
    format=Fp8,
    group=128,
)
MODELS = {
    "Llama-3.1-8B": _LLAMA_8B,
    "Llama-3.1-8B, AWQ": _LLAMA_8B._replace(format=FourBit, group=128),
    "Llama-3.1-8B, GPTQ with act-order": _LLAMA_8B._replace(
        format=FourBit, group=32, has_act_order=True, lora_rank=64
    ),
    "Llama-3.1-70B on 8 ranks": Model(8192, 3584, 128_256, Heads(range(8), 8, 128)),
    "Llama-3.2-1B": Model(2048, 8192, 128_256, Heads(range(32), 4, 64)),
    "Qwen2.5-7B": Model(3584, 18_944, 152_064, Heads(range(28), 7, 128)),
    "Qwen3-30B-A3B": Model(
        2048, 768, 151_936, Heads(range(32), 8, 128), has_head_norms=True, experts=128
    ),
    "Gemma-2-9B, windowed": Model(
        3584, 14_336, 256_000, Heads(range(16), 2, 256), {"window": 4096, "cap": 50}, "gelu_tanh"
    ),
    "Gemma-3-12B, global": Model(
        3840, 15_360, 262_208, Heads(range(16), 2, 256), None, "gelu_tanh", has_head_norms=True
    ),
    "Phi-3-mini": Model(3072, 8192, 32_064, Heads(range(32), 1, 96), {"window": 2047}),
    "GPT-2": Model(768, 3072, 50_257, Heads(range(12), 1, 64), None, "gelu_tanh", True),
    "XLM-RoBERTa-large": Model(
        1024, 4096, 250_002, Heads(range(16), 1, 64), None, "gelu", True, is_causal=False
    ),
    "DeepSeek-V3.2": _DEEPSEEK,
    "DeepSeek-V3 on 8 ranks, FP8 cache": _DEEPSEEK._replace(
        heads=LatentHeads(range(16), 512, 64, value_bytes=1)
    ),
    "Qwen3.5-397B-A17B": Model(
        4096,
        1024,
        248_320,
        Heads(range(32), 16, 256),
        {"turned": 64},
        experts=512,
        has_mrope=True,
        state=StateHeads(16, 4, 128, 128, 4, True),
    ),
    "Nemotron-3-Nano, FP8 cache": Model(
        2688,
        1856,
        131_072,
        Heads(range(32), 16, 128, 1),
        None,
        "relu2",
        experts=128,
        format=Fp8,
        state=StateHeads(8, 8, 128, 64, 4, False),
    ),
    "Gemma-4-31B, global, int8": Model(
        5376,
        21_504,
        262_208,
        Heads(range(32), 8, 512),
        {"turned": 128},
        "gelu_tanh",
        format=EightBit,
    ),
    "gpt-oss-120b": Model(
        2880,
        2880,
        201_088,
        Heads(range(64), 8, 64),
        {"window": 128},
        "clamped_swiglu",
        experts=128,
        format=Mxfp4,
        group=32,
        has_sinks=True,
    ),
}


def launch_layer(model, gpu, dtype):
    backend = CudaBackend(META, dtype, StepLimits(64, 2, 163_840), gpu)

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=META)

    hidden = model.hidden
    table = backend.linear(Weights(Dense(empty(model.vocabulary, hidden))))
    table.lookup(empty(1, dtype=torch.int32))
    bias = empty(hidden) if model.has_layer_norms else None
    norm = backend.add_norm(Norm(empty(hidden), 1e-5, bias, model.has_layer_norms))
    norm(empty(1, hidden), backend.residual(1, hidden))
    is_latent = isinstance(model.heads, LatentHeads)
    (_launch_latent_attention if is_latent else _launch_attention)(model, backend, empty)
    if model.state:
        _launch_recurrence(model.state, backend, empty)
    _launch_ffn(model, backend, empty)
    if model.lora_rank:
        _launch_lora(model, backend, empty)


def _launch_lora(model, backend, empty):
    limits = LoraLimits(8, model.lora_rank)
    (loras := backend.loras(limits)).begin_step(np.arange(3), None)
    for inputs, outputs in [
        (model.hidden, (model.hidden, 1024, 1024)),
        (model.mlp, (model.hidden,)),
    ]:
        held = HeldFactors(LoraShape(inputs, outputs), limits, META, backend.dtype)
        columns = [sum(outputs[:at]) for at in range(len(outputs))]
        loras.add(held, empty(3, inputs), empty(3, sum(outputs)), columns)
    routing = loras.route(empty(3, 8, dtype=torch.int32), 1)
    loras.add(held, empty(3, inputs), empty(24, sum(outputs)), columns, routing)


def _launch_attention(model, backend, empty):
    heads = model.heads
    qkv = empty(3, (len(heads.queries) + 2 * len(heads.kvs)) * heads.size)
    if model.has_head_norms:
        backend.head_norm(Norm(empty(len(heads.queries) + len(heads.kvs), heads.size), 1e-6))(qkv)
    layer = attention_of(heads.size, **model.attention or {})._replace(is_causal=model.is_causal)
    attend = paged_attention(backend, heads, [with_mrope(layer) if model.has_mrope else layer], 2)
    attend.begin_step(_SPANS)
    attend(0, qkv, backend.vector(empty(len(heads.queries))) if model.has_sinks else None)


def _launch_latent_attention(model, backend, empty):
    heads, selection = model.heads, None
    count, sizes = len(heads.queries), (heads.latent_size, heads.rope_size)
    backend.head_norm(Norm(empty(1, 1536), 1e-6))(empty(3, 1536))
    attend = backend.latent_attention(heads, [attention_of(heads.rope_size)], 2)
    attend.begin_step(_SPANS)
    if indexer := heads.indexer:
        widths = indexer.heads * indexer.size, indexer.size, indexer.heads
        selection = attend.select(0, *(empty(3, width) for width in widths))
    attend(0, *(empty(3, count * size) for size in sizes), empty(3, sum(sizes)), selection)


def _launch_recurrence(heads, backend, empty):
    state, vector = backend.recurrent_state(heads, 1, 1), backend.vector(empty(1))
    extra = None if heads.is_delta else vector
    state.begin_step([StateSpan(0, 1, 0), StateSpan(0, 40, 1)])
    weights = Recurrence(vector, extra, vector, vector, extra)
    state(0, weights, empty(41, heads.channels), empty(41, heads.heads * (1 + heads.is_delta)))


def _launch_ffn(model, backend, empty):
    def weights(outputs, inputs):
        if model.format is Dense:
            return Weights(Dense(empty(outputs, inputs)))
        code_type, scale_type = _TYPES[model.format]
        codes = empty(outputs, inputs // model.format.codes_per_byte, dtype=code_type)
        # Only FP8 has a scale for several outputs.
        by_output = torch.arange(outputs) // (128 if model.format is Fp8 else 1) % 100
        scales = by_output.to(scale_type)[:, None].expand(-1, inputs // (model.group or inputs))
        zeros = scales if model.format is FourBit else None
        order = torch.arange(inputs) if model.has_act_order else None
        bias = empty(outputs) if model.format is Mxfp4 else None
        return Weights(model.format(codes, scales, zeros, order), bias)

    hidden, number = model.hidden, model.experts
    up = None if model.activation == "relu2" else weights(model.mlp, hidden)
    mlp = Mlp(weights(model.mlp, hidden), up, weights(hidden, model.mlp))
    if number:
        spec = MoeSpec(model.mlp, model.activation, number, 8, True)
        router = Router(Weights(Dense(empty(number, hidden))), empty(number), empty(number))
        moe = backend.moe(spec, router, range(number), [mlp] * number)
    else:
        gate_up = backend.gated_linear(mlp.gate, mlp.up, model.activation)
        down = backend.linear(mlp.down)
    per_row = max(1, number // 10)  # so that experts get each height of tile
    for x in (empty(rows * per_row if rows > 1 else 1, hidden) for rows in _ROWS):
        moe(x, x) if number else down(gate_up(x))


def launch_sampling(model):
    sampler = TritonSampler(META, model.vocabulary, 1)
    tokens = torch.empty(1, dtype=torch.int64, device=META)
    sampler.pick(torch.empty(1, model.vocabulary, device=META), tokens)
    sampler.remember(tokens)
