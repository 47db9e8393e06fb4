"""What transformers computes in float32."""

import functools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 0.05
# The faster ones leave out the cap on scores, or take only some widths.
PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


@functools.cache
def model_of(location):
    return AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32, **PLAIN)


@functools.cache
def tokenizer_of(location):
    return AutoTokenizer.from_pretrained(location)


@torch.inference_mode()
def logits_of(location, prompt, answer):
    """A row for each token of the answer, given all tokens before it."""
    ids = torch.tensor([prompt + answer[:-1]])
    return model_of(location)(ids, logits_to_keep=len(answer)).logits[0]


def assert_matches_transformers(location, prompt, reply):
    """`reply` is greedy, with alternatives. Another token may win only in a near tie."""
    rows = logits_of(location, prompt, reply.token_ids).log_softmax(-1)
    known = len(tokenizer_of(location))  # later rows only pad the vocabulary
    assert [entry.token_id for entry in reply.logprobs] == reply.token_ids
    for row, entry in zip(rows, reply.logprobs, strict=True):
        assert entry.token_id < known
        assert row[:known].max() - row[entry.token_id] <= TOLERANCE
        assert entry.top
        for option, expected in zip(entry.top, row.topk(len(entry.top)).values, strict=True):
            assert abs(option.logprob - expected) <= TOLERANCE
        for option in (entry, *entry.top):
            assert abs(option.logprob - row[option.token_id]) <= TOLERANCE


def assert_scored_like_transformers(location, prompt, scores):
    rows = logits_of(location, prompt[:1], prompt[1:]).log_softmax(-1) if prompt[1:] else []
    assert [entry.token_id for entry in scores] == prompt[1:]
    for row, entry in zip(rows, scores, strict=True):
        for option in (entry, *entry.top):
            assert abs(option.logprob - row[option.token_id]) <= TOLERANCE
        mine = row[entry.token_id]
        assert (row > mine + TOLERANCE).sum() < entry.rank <= (row > mine - TOLERANCE).sum()
