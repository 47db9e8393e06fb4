import itertools
import random

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from shardmesh_worker.backends.cuda.sampling import TritonSampler
from shardmesh_worker.backends.interface import Bias, Choice, Draw, Penalties
from tests.gpu.device import DEVICE, FULL_SIZE, REFERENCE, randn

GREEDY = Draw(0, 0, 1, 0, 0)


def pick(sampler, logits, choices):
    tokens = torch.empty(len(logits), dtype=torch.int64, device=DEVICE)
    sampler.begin_step(choices)
    sampler.pick(logits.clone(), tokens)
    sampler.remember(tokens)
    return tokens.tolist()


def sample(logits, draws):
    sampler = TritonSampler(DEVICE, logits.shape[1], len(draws))
    return pick(sampler, logits, [Choice(n, draw, Penalties()) for n, draw in enumerate(draws)])


@pytest.mark.parametrize("vocabulary", [1, 17, 1001, 128_256] if FULL_SIZE else [17])
def test_draws_match_the_reference(vocabulary):
    keys = random.Random(0)
    settings = itertools.product([1e-5, 0.7, 2], [0, 1, 5], [1, 0.9, 1e-9], [0, 0.2, 1])
    draws = [GREEDY, *(Draw(*one, keys.getrandbits(64)) for one in settings)]
    draws = draws if FULL_SIZE else draws[::2]
    logits = 3 * randn(len(draws), vocabulary)
    assert sample(logits, draws) == REFERENCE.sample(logits, draws)


def test_filters_keep_equal_logits_in_a_vocabulary_of_many_blocks():
    keys = random.Random(0)
    settings = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 40, 1, 0), (1, 0, 0.5, 0), (2, 500, 0.9, 0.3)]
    draws = [Draw(*one, keys.getrandbits(64)) for one in settings * (40 if FULL_SIZE else 1)]
    logits = randn(len(draws), 8200, dtype=torch.bfloat16).float()
    logits[:, -1] = logits.amax(1)
    assert sample(logits, draws) == REFERENCE.sample(logits, draws)


def test_top_p_is_a_share_of_what_top_k_keeps():
    logits = torch.linspace(0, -0.1, 16, device=DEVICE).repeat(12, 1)
    assert set(sample(logits, [Draw(1, 4, 0.4, 0, key) for key in range(12)])) == {0, 1}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_broken_logits_still_give_a_token_of_the_vocabulary(value):
    logits = torch.full((6, 37), value, device=DEVICE)
    logits[3:, ::2] = randn(19)
    draws = [GREEDY, Draw(1e-45, 0, 0.5, 0, 1), Draw(1, 3, 0.5, 0.1, 1)] * 2
    assert set(sample(logits, draws)) <= set(range(37))


@pytest.mark.parametrize("size", [1e9, -1e9, 1e25])
def test_of_huge_logits_the_highest_wins(size):
    logits = size * (1 + randn(3, 37).abs())
    draws = [Draw(0.7, 0, 0.9, 0, 1), Draw(1.3, 5, 0.5, 0, 2), Draw(0.7, 0, 1, 0.1, 3)]
    assert sample(logits, draws) == logits.argmax(1).tolist()


def test_a_rows_bias_and_mask_come_before_the_filters():
    sampler, logits = TritonSampler(DEVICE, 21, rows=2), randn(1, 21)
    allowed = np.arange(21) % 3 == 2
    sampler.load_bias(1, Bias(torch.tensor([5]), torch.tensor([50.0])))  # the row's earlier owner
    sampler.load_bias(1, Bias(torch.tensor([0, 20]), torch.tensor([99.0, 1.5])))
    sampler.restrict({1: np.packbits(allowed, bitorder="little")})
    expected = logits.masked_fill(torch.tensor(~allowed, device=DEVICE), -torch.inf)
    expected[0, 20] += 1.5
    for key in range(10):
        draw = Draw(1, key, 0.9, 0, key)
        choices = [Choice(1, draw, Penalties(), is_biased=True)]
        assert pick(sampler, logits, choices) == REFERENCE.sample(expected, [draw])

    sampler.restrict({1: None})
    assert pick(sampler, logits, [Choice(1, GREEDY, Penalties(), is_biased=True)]) == [0]
    assert pick(sampler, logits, [Choice(1, GREEDY, Penalties())]) == [logits.argmax()] != [0]


def test_penalties_count_the_prompt_earlier_answers_and_each_new_token():
    sampler, penalties = TritonSampler(DEVICE, 12, rows=3), Penalties(1.7, 0.3, 0.2)
    sampler.load_history(2, torch.arange(12), prompt_length=0)  # the row's earlier owner
    prompt, answer = [3, 3, 4], [4, 5, 5]
    sampler.load_history(2, torch.tensor(prompt + answer), len(prompt))
    for key in range(16):
        logits, draw = randn(1, 12), Draw(key % 2, 4, 1, 0, key)
        seen = torch.tensor([prompt + answer], device=DEVICE)
        counts = seen[0, len(prompt) :].bincount(minlength=12)
        penalized = RepetitionPenaltyLogitsProcessor(1.7)(seen, logits.clone())
        penalized -= 0.3 * (counts > 0) + 0.2 * counts
        answer += REFERENCE.sample(penalized, [draw])
        assert pick(sampler, logits, [Choice(2, draw, penalties)]) == answer[-1:]
    assert sampler.last_tokens.tolist() == [0, 0, answer[-1]]
