"""The comparisons that the GPU tests rely on must reject every real difference."""

import math

import pytest
import torch

from shardmesh_protos.v1.tokens_pb2 import SampledToken, Sampling
from tests.gpu.near_ties import (
    ERROR,
    FollowedRouting,
    assert_answer_follows,
    can_sample,
    reference_token,
)

GAPS = pytest.mark.parametrize(("gap", "is_near"), [(1.5 * ERROR, True), (2.5 * ERROR, False)])


def request(**settings):
    return Sampling(**{"top_p": 1, "repetition_penalty": 1} | settings), [0], []


def possible(logits, **settings):
    logits = torch.tensor(logits)
    return {n for n in range(len(logits)) if can_sample(n, logits, *request(**settings))}


def seed_that_prefers(*order):
    """With it, these tokens win in this order, even with far lower logits."""

    def winner(seed, beaten):
        logits = torch.tensor([-99.0 if n in beaten else 0 for n in range(len(order))])
        logits[order[len(beaten)]] = -1
        return reference_token(logits, *request(temperature=1, seed=seed))

    places = range(len(order))
    return next(s for s in range(1000) if all(winner(s, order[:n]) == order[n] for n in places))


@GAPS
def test_a_greedy_token_may_differ_only_in_a_near_tie(gap, is_near):
    assert possible([0, 5, 5 - gap, 4]) == ({1, 2} if is_near else {1})


@GAPS
def test_a_tie_is_judged_after_the_bias(gap, is_near):
    assert possible([5.0, 5, 1 - gap], logit_bias={1: -1, 2: 4}) == ({0, 2} if is_near else {0})


@GAPS
def test_a_token_may_cross_the_cut_of_top_k_only_in_a_near_tie(gap, is_near):
    settings = {"temperature": 1, "top_k": 2, "seed": seed_that_prefers(2, 0, 1)}
    assert possible([0.5, 0, -gap], **settings) == ({0, 2} if is_near else {0})
    assert possible([0.5, -gap, 0], **settings) == ({0, 2} if is_near else {2})


@GAPS
def test_a_token_may_cross_the_cut_of_top_p_only_in_a_near_tie(gap, is_near):
    settings = {"temperature": 1, "top_p": 0.5, "seed": seed_that_prefers(1, 0, 2)}
    rest = math.log(0.6), math.log(0.4)
    assert possible([gap, *rest], **settings) == ({0, 1} if is_near else {0})
    assert possible([-gap, *rest], **settings) == ({0, 1} if is_near else {1})


def test_the_tokens_of_another_seed_are_rejected():
    logits, answer = torch.zeros(20, 50), []
    for row in logits:
        answer.append(reference_token(row, request(temperature=1, seed=1)[0], [0], answer))
    tokens = [SampledToken(token_id=token) for token in answer]
    assert_answer_follows(logits, request(temperature=1, seed=1)[0], [0], tokens)
    with pytest.raises(AssertionError, match="more than a near tie"):
        assert_answer_follows(logits, request(temperature=1, seed=2)[0], [0], tokens)


@pytest.mark.parametrize(
    "change",
    [{"logprob": -0.73}, {"top_logprobs": [-0.69, -1.24]}, {"top_token_ids": [0, 2]}],
    ids=str,
)
def test_a_wrong_log_probability_is_rejected(change):
    logits, (sampling, prompt, _) = torch.tensor([[0.5, 0.3, 0.2]]).log(), request(logprobs=2)
    right = {"logprob": -0.69, "top_logprobs": [-0.69, -1.2], "top_token_ids": [0, 1]}
    assert_answer_follows(logits, sampling, prompt, [SampledToken(**right)])
    with pytest.raises(AssertionError):
        assert_answer_follows(logits, sampling, prompt, [SampledToken(**right | change)])


def follow_a_router_whose_last_choice_is_behind_by(gap):
    with FollowedRouting([torch.tensor([[0, 2]])]):
        return torch.topk(torch.tensor([[3, 1 + gap, 1, 0]]).softmax(1), 2)[1].tolist()


def test_an_expert_may_differ_only_in_a_near_tie():
    assert follow_a_router_whose_last_choice_is_behind_by(1.5 * ERROR) == [[0, 2]]
    with pytest.raises(AssertionError, match="more than a near tie"):
        follow_a_router_whose_last_choice_is_behind_by(2.5 * ERROR)
