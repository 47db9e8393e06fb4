"""LoRA adapters on real ranks, against the models that PEFT merges them into."""

import pytest

from shardmesh_scheduler.telemetry import metrics
from tests.support.adapters import (
    ATTENTION,
    MLP,
    merged,
    modules_flag,
    save_adapter,
    save_by_hand,
    save_kinds,
)
from tests.support.engine import ask, engine
from tests.support.families import save_family
from tests.support.oracle import (
    PROMISED,
    assert_matches_transformers,
    assert_scored_like_transformers,
    random_prompts,
)
from tests.support.quantized import save_quantized

PROMPTS = random_prompts((1, 17, 70))
# Fused and transposed modules, interleaved rope, gates, latents, states, routers and experts.
TARGETS = {
    "gpt2": ["c_attn", "c_proj", "c_fc"],
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "cohere": ATTENTION + MLP,
    "gemma4_text": r".*layers.\d.((self_attn|mlp).\w+_proj|per_layer_(input_gate|projection))",
    "deepseek_v3": "all-linear",
    "mixtral": "all-linear",
    "qwen3_next": "all-linear",
    "gpt_oss": ["q_proj", "experts.gate_up_proj", "experts.down_proj", "router.weight"],
    "qwen3_5_text": "all-linear",
    "nemotron_h": [*ATTENTION, "in_proj", "experts.up_proj", "experts.down_proj"],
}


@pytest.fixture(scope="module")
def adapters(tied_model, tmp_path_factory):
    return save_kinds(tied_model, tmp_path_factory.mktemp("adapters"))


def assert_like_merged(running, base, adapters, **options):
    """Requests for each adapter and for the base model arrive together."""
    asked = [(prompt, name) for prompt in PROMPTS for name in ("", *adapters)]
    replies = running.generate(*(ask(p, 6, adapter=n, logprobs=5, **options) for p, n in asked))
    for (prompt, name), reply in zip(asked, replies, strict=True):
        folder = merged(adapters[name]) if name else base
        assert_matches_transformers(folder, prompt, reply, PROMISED)
        if "prompt_logprobs" in options:
            assert_scored_like_transformers(folder, prompt, reply.prompt_logprobs, PROMISED)
    return replies


@pytest.mark.parametrize(
    "layout",
    [
        {"dtype": "auto"},
        {"tp": 3, "dtype": "auto"},
        {"tp": 3, "tensor_shares": "1,2,4"},
        {"tp": 2, "pp": 2, "max_num_batched_tokens": 32},
        {"like_a_gpu": True},
        {"speculative_method": "ngram"},
    ],
    ids=str,
)
def test_adapters_and_the_base_model_match_their_merged_models(tied_model, adapters, layout):
    with engine(tied_model, lora_modules=modules_flag(adapters), **layout) as running:
        replies = assert_like_merged(running, tied_model, adapters)
        assert_like_merged(running, tied_model, adapters, prompt_logprobs=1)
    firsts = sorted(one.logprobs[0].logprob for one in replies[-4:])
    assert len({*firsts}) == 4 and firsts[-1] - firsts[0] > 4 * PROMISED


def settings_for(family):
    targets, parameters = TARGETS[family], None
    if isinstance(targets, list):
        parameters = [one for one in targets if "." in one] or None
        targets = [one for one in targets if "." not in one]
    return {"r": 4, "target_modules": targets, "target_parameters": parameters}


@pytest.mark.parametrize("family", TARGETS)
def test_the_modules_of_other_families(tmp_path, family):
    # With the usual seed, two of Gemma's experts nearly tie.
    base = save_family(tmp_path / "base", family, seed=1 + (family == "gemma4_text"))
    settings = settings_for(family) | {"fan_in_fan_out": family == "gpt2"}
    adapters = {"a": save_adapter(base, tmp_path / "a", **settings)}
    with engine(base, 3, lora_modules=modules_flag(adapters)) as running:
        assert_like_merged(running, base, adapters)


@pytest.mark.parametrize(
    "layout",
    [
        {"max_loras": 1},
        {"tp": 2, "enable_expert_parallel": True},
        {"tp": 2, "like_a_gpu": True, "enable_expert_parallel": True},
        {"tp": 2, "like_a_gpu": True, "enable_expert_parallel": False},
    ],
    ids=str,
)
def test_adapters_of_experts_in_both_of_pefts_forms_share_a_batch(tmp_path, layout):
    base = save_family(tmp_path / "base", "deepseek_v3")
    adapters = {"fused": save_adapter(base, tmp_path / "fused", target_modules="all-linear")}
    # As PEFT writes them with transformers 4, where each expert has modules of its own.
    save_by_hand(base, adapters.setdefault("apart", tmp_path / "apart"), 3, r"experts\.[135]\.\w+")
    with engine(base, lora_modules=modules_flag(adapters), **layout) as running:
        assert_like_merged(running, base, adapters)


def test_with_adapted_experts_neither_company_nor_the_layout_changes_a_bit(tmp_path):
    base = save_family(tmp_path / "base", "deepseek_v3")
    flag = f"a={save_adapter(base, tmp_path / 'a', target_modules='all-linear')}"
    asked = [ask(PROMPTS[1], 6, adapter=name, logprobs=3) for name in ("", "a")]
    with engine(base, lora_modules=flag) as running:
        alone = [running.generate(one)[0] for one in asked]
    with engine(base, 3, lora_modules=flag) as running:
        assert running.generate(*asked) == alone != alone[::-1]


@pytest.mark.parametrize(("method", "order"), [("awq", None), ("gptq", "own")])
def test_over_quantized_weights(tmp_path, method, order):
    source = save_family(tmp_path / "source", "llama", intermediate_size=128)
    packed, wide = save_quantized(source, tmp_path, method, 32, order)
    adapters = {"a": save_adapter(wide, tmp_path / "a", target_modules="all-linear")}
    with engine(packed, 2, lora_modules=modules_flag(adapters)) as running:
        assert_like_merged(running, wide, adapters)


def test_all_share_their_steps_and_company_changes_no_bit(tied_model, adapters):
    asked = [ask(PROMPTS[1], 8, adapter=name, logprobs=3) for name in ("", *adapters)]
    with engine(tied_model, dtype="auto") as plain:
        without = plain.generate(asked[0])
    with engine(tied_model, dtype="auto", lora_modules=modules_flag(adapters)) as running:
        alone = [running.generate(one)[0] for one in asked]
        assert [one.cached_tokens for one in alone] == [0] * 4  # no adapter finds another's prefix
        before, together = running.passes, running.generate(*asked)
        assert running.passes - before == 8
    assert together == alone and alone[:1] == without
    assert [one.cached_tokens for one in together] == [16] * 4


def test_more_adapters_than_slots_take_turns(tied_model, adapters):
    before = metrics.ADAPTER_LOADS._value.get()
    with engine(tied_model, lora_modules=modules_flag(adapters), max_loras=1) as running:
        assert_like_merged(running, tied_model, adapters)
    assert 3 <= metrics.ADAPTER_LOADS._value.get() - before <= 9


@pytest.mark.parametrize("layout", [{"dtype": "auto"}, {"like_a_gpu": True}], ids=str)
def test_an_adapter_that_overflows_harms_no_other_request(tied_model, tmp_path, layout):
    settings = {"r": 2, "lora_alpha": 1e6, "target_modules": "all-linear"}
    wild = save_adapter(tied_model, tmp_path / "wild", spread=1e4, **settings)
    plain, harmful = ask(PROMPTS[2], 8, logprobs=3), ask(PROMPTS[2], 8, adapter="wild")
    flags = {"lora_modules": f"wild={wild}", "enable_prefix_caching": False}
    with engine(tied_model, 2, **flags, **layout) as running:
        beside, ended = running.generate(plain, harmful)
        assert len(ended.token_ids) == 8
        for reply in (beside, *running.generate(plain, plain, plain)):  # on its used blocks too
            assert_matches_transformers(tied_model, PROMPTS[2], reply, PROMISED)
