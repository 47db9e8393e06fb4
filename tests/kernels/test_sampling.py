import itertools
import random

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from shardmesh_worker.backends.interface import Draw


@pytest.mark.parametrize("vocabulary", [1, 2, 17, 1001, 49_152])
def test_draws_match_the_reference(compiled, reference, vocabulary):
    keys = random.Random(0)
    settings = itertools.product([0, 1e-5, 0.7, 2], [0, 1, 5], [1, 0.9, 1e-9], [0, 0.2, 1])
    draws = [Draw(*one, keys.getrandbits(64)) for one in settings]
    logits = 3 * torch.randn(len(draws), vocabulary)
    assert compiled.sample(logits, draws) == reference.sample(logits, draws)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1, 0, 1, 0), (0.5, 0, 1, 0), (1, 4, 1, 0), (1, 0, 0.7, 0), (1, 0, 1, 0.2), (2, 9, 0.8, 0.3)],
)
def test_tokens_have_the_frequencies_of_transformers(compiled, temperature, top_k, top_p, min_p):
    logits, samples, keys = 1.5 * torch.randn(1, 20), 40_000, random.Random(0)
    warped = logits / temperature
    for warper in (TopKLogitsWarper(top_k or 20), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)):
        warped = warper(None, warped)
    expected = warped[0].softmax(0)

    draws = [Draw(temperature, top_k, top_p, min_p, keys.getrandbits(64)) for _ in range(samples)]
    tokens = torch.tensor(compiled.sample(logits.repeat(samples, 1), draws))
    seen = tokens.bincount(minlength=20) / samples
    assert ((seen - expected).abs() <= 4.5 * (expected / samples).sqrt()).all()


def test_greedy_takes_the_first_of_equal_logits(compiled):
    logits = torch.zeros(1, 100)
    logits[0, [37, 38, 99]] = 1
    assert compiled.sample(logits, [Draw(0, 0, 1, 0, 0)]) == [37]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(compiled, value):
    draws = [Draw(0, 0, 1, 0, 1), Draw(1, 0, 1, 0, 1), Draw(1, 3, 0.5, 0.1, 1)]
    assert set(compiled.sample(torch.full((3, 37), value), draws)) <= set(range(37))
