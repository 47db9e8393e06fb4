"""Speculative decoding and int8."""

import json
import re

import pytest

from shardmesh_common.errors import OperatorError
from shardmesh_scheduler.settings import EngineSettings
from tests.support.engine import ask, engine
from tests.support.families import save_family
from tests.support.mesh import greedy, serving

ASKS = [
    ask([5, 6, 7] * 30, 150, logprobs=2, logit_bias={5: 8, 6: 8}),
    ask([9] * 14, 19, logit_bias={9: 100}),
    ask([9] * 14, 90, logit_bias={9: 100}, min_tokens=5, stop_token_ids=[9]),
    *(
        ask([3, 4], 150, temperature=1, seed=1, choice=n, top_k=2, logit_bias={7: 30, 8: 30})
        for n in range(2)
    ),
    ask([3, 5], 60, temperature=1, seed=2, frequency_penalty=0.3, logprobs=0),
    ask([3, 6], 80, temperature=1, seed=3, regex="(abc, ){9}[a-f]{5}", stop_token_ids=[2, 77]),
]


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize("has_windows", [False, True])
def test_draft_tokens_change_no_answer(tied_model, tmp_path, has_windows, method):
    """The draft is the model itself, which is right but for penalties, biases and grammars."""
    long = {"max_position_embeddings": 1024}
    model = save_family(tmp_path, "gemma2", **long) if has_windows else tied_model
    with engine(model, tp=2) as plain:
        expected = plain.generate(*ASKS)
    flags = {"speculative_config": json.dumps({"method": "ngram", "num_speculative_tokens": 7})}
    if method == "draft_model":
        flags = {"speculative_model": str(model)}
    with engine(model, tp=2, max_num_batched_tokens=40, **flags) as drafting:
        assert [drafting.generate(one)[0] for one in ASKS] == expected
        assert drafting.generate(*ASKS) == expected

        before = drafting.passes
        drafting.generate(ask([9] * 14, 800, logit_bias={9: 100} if method == "ngram" else {}))
        assert drafting.passes - before < 800 / 4


def test_a_draft_model_through_the_mesh(mesh, tied_model):
    request = [5, 6, 7], greedy(300, logprobs=2)
    with serving(tied_model, "-tp", 2, "--speculative-model", tied_model) as drafting:
        assert drafting.client.generate(*request).choices == mesh.client.generate(*request).choices
        steps = re.search(r"shardmesh_step_seconds_count\S* (.*)", drafting.http("/metrics")[1])
        assert float(steps[1]) < 300 / 4


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative_method": "draft_model"},
        {"speculative_method": "ngram", "speculative_model": "a"},
        {"speculative_method": "ngram", "pipeline_parallel_size": 2},
        {"speculative_method": "ngram", "num_speculative_tokens": 0},
        {"speculative_config": '{"method": "eagle", "model": "a"}'},
        {"speculative_config": "[]"},
    ],
    ids=str,
)
def test_flags_that_cannot_work_are_refused(flags):
    with pytest.raises(OperatorError, match=r"(?i)speculative"):
        EngineSettings(**flags).check()


def test_int8_is_close_to_the_model_and_the_same_in_any_batch(tied_model):
    request = ask(range(3, 200), 30, prompt_logprobs=0, logprobs=1)
    with engine(tied_model, quantization="int8") as rounded, engine(tied_model) as plain:
        (alone,), (_, together) = (
            rounded.generate(request),
            rounded.generate(ask([4, 5], 30), request),
        )
        exact = plain.generate(request)[0].prompt_logprobs
    assert together == alone
    errors = [
        abs(a.logprob - b.logprob) for a, b in zip(together.prompt_logprobs, exact, strict=True)
    ]
    assert 1e-3 < sum(errors) / len(errors) < 0.2


def test_a_back_end_refuses_what_it_does_not_declare(tied_model):
    with (
        pytest.raises(OperatorError, match="needs the cpu back end"),
        engine(tied_model, like_a_gpu=True, quantization="int8"),
    ):
        pass
