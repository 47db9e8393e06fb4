"""Guessing and int8, through the whole mesh."""

import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardmesh import SamplingParams, StructuredOutputsParams
from shardmesh_common.errors import OperatorError
from shardmesh_scheduler.settings import EngineSettings
from tests.support.mesh import greedy, serving

_FORM = StructuredOutputsParams(regex="(abc, ){9}[a-f]{5}")
ASKS = [
    ([5, 6, 7] * 30, greedy(150, logprobs=2, logit_bias={5: 8, 6: 8})),
    ([9] * 14, greedy(19, logit_bias={9: 100})),
    ([9] * 14, greedy(90, logit_bias={9: 100}, min_tokens=5, stop_token_ids=[9])),
    ("the fox", SamplingParams(seed=1, max_tokens=150, n=2, top_k=2, logit_bias={7: 30, 8: 30})),
    ("the dog", SamplingParams(seed=2, max_tokens=60, frequency_penalty=0.3, logprobs=0)),
    ("a list", SamplingParams(seed=3, max_tokens=80, structured_outputs=_FORM)),
]


def steps(mesh):
    return float(re.search(r"shardmesh_step_seconds_count\S* (.*)", mesh.http("/metrics")[1])[1])


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_guesses_change_no_answer(mesh, tied_model, method):
    """The draft is the model itself, which is right but for penalties, biases and grammars."""
    flags = ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 7}']
    if method == "draft_model":
        flags = ["--speculative-model", tied_model]
    with serving(tied_model, "-tp", 2, "--max-num-batched-tokens", 40, *flags) as guessing:
        expected = [mesh.client.generate(*ask).choices for ask in ASKS]
        assert [guessing.client.generate(*ask).choices for ask in ASKS] == expected
        with ThreadPoolExecutor(len(ASKS)) as pool:
            together = pool.map(lambda ask: guessing.client.generate(*ask).choices, ASKS)
        assert list(together) == expected

        before, (prompt, params) = steps(guessing), ASKS[1]
        bias = params.logit_bias if method == "ngram" else None
        guessing.client.generate(
            prompt, dataclasses.replace(params, max_tokens=800, logit_bias=bias)
        )
        assert steps(guessing) - before < 800 / 4
        guessing.wait_until_idle()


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


def test_int8_is_close_to_the_model_and_the_same_in_any_batch(mesh, tied_model):
    prompt, ask = list(range(3, 200)), greedy(30, prompt_logprobs=0, logprobs=1)
    with serving(tied_model, "--quantization", "int8") as rounded:
        alone = rounded.client.generate(prompt, ask)
        together = rounded.client.generate([[4, 5], prompt], ask).choices[1]
    assert together.logprobs == alone.logprobs
    exact = mesh.client.generate(prompt, ask).choices[0].prompt_logprobs
    errors = [
        abs(a.logprob - b.logprob) for a, b in zip(together.prompt_logprobs, exact, strict=True)
    ]
    assert 1e-3 < sum(errors) / len(errors) < 0.2
