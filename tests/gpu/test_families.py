"""Between them, these families use every variant of every kernel."""

import pytest
import torch

from tests.gpu.device import DEVICE, ON_GPU, backend
from tests.support.families import FAMILIES, save_family
from tests.support.quantized import save_quantized
from tests.support.threads import (
    STEPS,
    assert_like_transformers,
    decoder_of,
    log_probabilities,
    on_ranks,
)

# The interpreter takes a second for each layer.
SMALL = {} if ON_GPU else {"num_hidden_layers": 1}
SOME = ["cohere", "gemma2", "gpt2", "phi3", "qwen3_moe"]


def run(folder):
    def work(group):
        decoder = decoder_of(folder, backend(torch.float32), group)
        steps = STEPS if ON_GPU else [(2, 20), (1, 1)]
        return log_probabilities(decoder, steps, lambda ids: torch.tensor(ids, device=DEVICE))

    return on_ranks(1, work)


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else SOME)
def test_a_family_matches_transformers(tmp_path, family):
    assert_like_transformers(tmp_path, run(save_family(tmp_path, family, **SMALL)))


def test_experts_in_four_bits_with_act_order(tmp_path):
    source = save_family(tmp_path / "source", "mixtral", intermediate_size=64, **SMALL)
    packed, wide = save_quantized(source, tmp_path, "gptq", 32, order="shared")
    assert_like_transformers(wide, run(packed))
