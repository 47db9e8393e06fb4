"""Allowed tokens and bad words, wherever a rank learns of the tokens that it has drawn."""

import pytest

from tests.support.engine import ask, engine

BAD_WORDS = [[9], [5, 6], [6, 6, 7]]


@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"pp": 2}, {"like_a_gpu": True}, {"speculative_method": "ngram"}],
    ids=str,
)
def test_no_bad_word_is_generated_even_across_a_resumption(tied_model, layout):
    rules = {"allowed_token_ids": [5, 6, 7, 9], "temperature": 2, "seed": 1}
    rules["bad_words"] = [{"token_ids": word} for word in BAD_WORDS]
    with engine(tied_model, **layout) as running:
        (reply,) = running.generate(ask([5], 150, **rules))
        text = "".join(map(str, reply.token_ids))
        assert {*text} == {*"567"} and "57" in text and "767" in text
        assert not any("".join(map(str, word)) in text for word in BAD_WORDS)

        cuts = [at + 2 for at in range(100) if text.startswith("66", at)][:6]
        resumed = [ask([5, *reply.token_ids[:cut]], 1, **rules) for cut in cuts]
        for submission, cut in zip(resumed, cuts, strict=True):
            submission.generated = cut
        tokens = [one.token_ids[0] for one in running.generate(*resumed)]
    assert cuts and tokens == [reply.token_ids[cut] for cut in cuts]
