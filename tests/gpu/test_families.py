"""Between them, these families use every variant of every kernel."""

import contextlib

import pytest
import torch

from tests.gpu.device import FULL_SIZE, backend
from tests.gpu.layers import few_layers
from tests.gpu.near_ties import WITHOUT_TIES, FollowedRouting, recorded_routing
from tests.support.families import FAMILIES, save_family
from tests.support.oracle import PROMISED, model_of
from tests.support.quantized import save_quantized
from tests.support.threads import STEPS, TOKENS, decoder_of, log_probabilities, on_ranks

SOME = ["cohere", "gemma2", "gpt2", "phi3", "qwen3_moe"]
SOME += ["gemma4_text", "glm_moe_dsa", "gpt_oss", "minimax_m2", "nemotron_h", "qwen3_next"]
# With the usual weights, the float16 cache alone takes nine tenths of the tolerance.
SEEDS = {"qwen2": {"seed": 3}}


def settings_of(family):
    """The interpreter takes a second for each layer. Its few tokens have no near tie."""
    if FULL_SIZE:
        return WITHOUT_TIES.get(family, {})
    return few_layers(family, 1) | ({"index_topk": 4} if "index_topk" in FAMILIES[family] else {})


def assert_like_transformers(folder, their_folder, *, follows=True):
    """transformers uses the experts that we chose, if its own routers nearly choose them too."""
    steps = STEPS if FULL_SIZE else [(2, 20 if follows else 6), (1, 1)]

    def work(group):
        return log_probabilities(decoder_of(folder, backend(torch.float32), group), steps)

    with recorded_routing() as routing:
        ours, theirs = on_ranks(1, work), model_of(their_folder)
    routers = len(routing) // len(steps) * follows
    owners = torch.cat([torch.repeat_interleave(torch.tensor(lengths)) for lengths in steps])
    by_router = [torch.cat(routing[number::routers]) for number in range(routers)]
    for sequence, (tokens, rows) in enumerate(zip(TOKENS, ours, strict=True)):
        choices = [chosen[owners == sequence] for chosen in by_router]
        followed = FollowedRouting(choices)
        with torch.inference_mode(), followed if follows else contextlib.nullcontext():
            logits = theirs(torch.as_tensor(tokens[None, : len(rows)])).logits[0]
        assert not followed.choices
        assert (rows - logits.log_softmax(-1)).abs().max() <= PROMISED


@pytest.mark.parametrize("family", FAMILIES if FULL_SIZE else SOME)
def test_a_family_matches_transformers(tmp_path, family):
    save_family(tmp_path, family, **settings_of(family), **SEEDS.get(family, {}))
    assert_like_transformers(tmp_path, tmp_path, follows=family not in WITHOUT_TIES)


def test_experts_in_four_bits_with_act_order(tmp_path):
    source = save_family(
        tmp_path / "source", "mixtral", intermediate_size=64, **settings_of("mixtral")
    )
    packed, wide = save_quantized(source, tmp_path, "gptq", 32, order="shared")
    assert_like_transformers(packed, wide)
