"""A seeded request gives the same bits, whatever happens around it."""

import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardmesh import SamplingParams
from tests.support.checkpoints import VOCABULARY
from tests.support.mesh import serving

PARAMS = SamplingParams(
    max_tokens=150,
    temperature=0.9,
    top_p=0.95,
    frequency_penalty=0.3,
    repetition_penalty=1.1,
    seed=7,
    logprobs=5,
    ignore_eos=True,
)


def prompts(seed, count):
    tokens = random.Random(seed)
    return [tokens.choices(range(VOCABULARY), k=tokens.randint(40, 120)) for _ in range(count)]


def together(mesh, many, params=PARAMS):
    with ThreadPoolExecutor(len(many)) as pool:
        return list(pool.map(lambda prompt: mesh.client.generate(prompt, params), many))


def numbers(replies):
    return [reply.logprobs for reply in replies]


@pytest.fixture(scope="module")
def cramped(tied_model):
    """Room for about three requests, in steps of seven tokens."""
    flags = ["--kv-cache-memory=120KiB", "--max-num-batched-tokens=7", "--no-enable-prefix-caching"]
    with serving(tied_model, "-tp", 2, *flags) as running:
        yield running


def test_alone_in_a_crowd_chunked_and_preempted(mesh, cramped):
    many = prompts(1, 30)
    in_a_crowd = together(mesh, many)
    alone = [cramped.client.generate(prompt, PARAMS) for prompt in many[:3]]
    assert {reply.usage.cached_tokens for reply in in_a_crowd + alone} == {0}
    assert cramped.group().preemptions == 0
    assert numbers(alone) == numbers(in_a_crowd[:3])

    assert numbers(together(cramped, many)) == numbers(in_a_crowd)
    assert cramped.group().preemptions > 0
    cramped.wait_until_idle()


def test_from_the_prefix_cache(mesh):
    (prompt,) = prompts(2, 1)
    first, again = mesh.client.generate(prompt, PARAMS), mesh.client.generate(prompt, PARAMS)
    assert first.usage.cached_tokens == 0
    assert again.usage.cached_tokens == (len(prompt) - 1) // 16 * 16
    assert again.logprobs == first.logprobs


def test_a_next_turn_reuses_generated_tokens_and_equals_a_fresh_run(mesh, cramped):
    (prompt,) = prompts(3, 1)
    longer = prompt + mesh.client.generate(prompt, PARAMS).token_ids
    cached, fresh = mesh.client.generate(longer, PARAMS), cramped.client.generate(longer, PARAMS)
    assert cached.usage.cached_tokens == (len(longer) - 1) // 16 * 16
    assert fresh.usage.cached_tokens == 0
    assert cached.logprobs == fresh.logprobs


def test_requests_that_arrive_together_compute_their_prefix_once(mesh):
    prefix = random.Random(4).choices(range(VOCABULARY), k=2048)
    replies = together(mesh, [prefix + own for own in prompts(4, 8)])
    assert sorted(reply.usage.cached_tokens for reply in replies) == [0] + [2048] * 7


def test_other_seeds_and_no_seed_give_other_answers(mesh):
    seeded = [dataclasses.replace(PARAMS, seed=seed) for seed in (1, -1, 2**63 - 1, None, None)]
    assert len({tuple(mesh.client.generate([5], params).token_ids) for params in seeded}) == 5
