"""Draft tokens from a checkpoint's multi-token prediction head."""

import pytest

from shardmesh_models.errors import ModelError
from tests.support.checkpoints import edit_config
from tests.support.engine import ask, engine
from tests.support.families import save_family
from tests.support.mtp import HEADS, save_with_head
from tests.support.oracle import PROMISED, random_prompts

# So hot that the noise, which the head gets too, decides many tokens and not all.
ASKS = [ask(one, 40, temperature=6, seed=1, logprobs=1) for one in random_prompts((1, 45, 70))]


@pytest.mark.parametrize("family", HEADS)
def test_the_head_drafts_what_transformers_would_and_changes_no_answer(tmp_path, family):
    model, expected_logits = save_with_head(tmp_path, family)
    with engine(model, tp=2) as plain:
        expected = plain.generate(*ASKS)
    with engine(model, tp=2, speculative_method="mtp", max_num_batched_tokens=32) as drafting:
        assert drafting.generate(*ASKS) == expected

        proposer, logits, proposals = drafting.runners[0]._proposer, [], []
        drafts, logits_of = proposer._drafts, proposer._drafts._executor.logits
        drafts._executor.logits = lambda x: logits.append(logits_of(x)) or logits[-1].clone()

        def recorded(sequences, counts):
            made = drafts(sequences, counts)
            proposals.extend(
                (list(one.tokens), tokens[:count])
                for one, tokens in zip(sequences, made, strict=True)
                for count in range(len(tokens))
            )
            return made

        proposer._drafts, before = recorded, drafting.passes
        (again,) = drafting.generate(ASKS[1])
        assert (again, again.cached_tokens) == (expected[1], 32)
        assert 40 / 3 < drafting.passes - before < 36  # drafts were both accepted and rejected
    errors = [
        float((ours[0] - expected_logits(*proposal)).abs().max())
        for proposal, ours in list(zip(proposals, logits, strict=True))[:12]
    ]
    assert max(errors) < PROMISED


def test_a_model_without_a_head_says_so(tied_model):
    with (
        pytest.raises(ModelError, match="no multi-token"),
        engine(tied_model, speculative_method="mtp"),
    ):
        pass


def test_a_layer_that_the_config_leaves_out_is_not_taken_for_a_head(tmp_path):
    edit_config(save_family(tmp_path, "glm4_moe"), num_hidden_layers=2)
    with pytest.raises(ModelError, match=r"layers\.2\..* is left over"), engine(tmp_path):
        pass
