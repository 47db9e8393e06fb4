"""Draft tokens that the device proposes and verifies, a pass ahead of the host."""

import contextlib
import gc
import random
from array import array
from types import SimpleNamespace

import pytest
import torch
import triton

from shardmesh_protos.v1.tokens_pb2 import SampledToken
from shardmesh_worker.backends.staging import StepLimits
from shardmesh_worker.speculation.device_proposers import DeviceNgrams, PassInputs
from shardmesh_worker.speculation.ngram import ngram_drafts
from tests.gpu.device import DEVICE, FULL_SIZE
from tests.gpu.layers import few_layers
from tests.gpu.near_ties import WITHOUT_TIES, assert_answer_follows
from tests.support.engine import ask, engine
from tests.support.families import save_family
from tests.support.mtp import HEADS, save_with_head
from tests.support.oracle import PROMISED, logits_of, tokenizer_of

LONG = 90 if FULL_SIZE else 7
_SIZES = {"max_num_seqs": 5, "max_num_batched_tokens": 64}
if not FULL_SIZE:
    _SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 6, "num_speculative_tokens": 2}
# The first three repeat themselves, so that some drafts are accepted and some are not.
ASKS = [
    ask([3, 4] * 7, LONG, temperature=1, seed=1, top_k=2, logit_bias={7: 30, 8: 30}),
    ask([9] * 5, LONG - 2, logit_bias={9: 40, 8: 36}, frequency_penalty=1),
    ask([5, 6, 7] * 9, LONG, logit_bias={5: 8, 6: 8}, min_tokens=5, stop_token_ids=[5]),
    ask([3, 5], LONG // 2, temperature=1, seed=2, top_p=0.9, repetition_penalty=1.3),
    ask([3, 6], LONG // 3, logprobs=2),
][: None if FULL_SIZE else 2]


@contextlib.contextmanager
def drafting(model, **flags):
    gc.collect()  # an earlier test's graphs must not be freed while these live
    sizes = {"backend": "cuda", "kv_cache_memory": "50MiB", "max_model_len": 256} | _SIZES
    with engine(model, device=DEVICE, **sizes | flags) as running:
        assert not running.ready[0].diagnoses
        with triton.knobs.runtime.scope():
            compiled = []
            triton.knobs.runtime.jit_post_compile_hook = lambda **what: compiled.append(
                what["repr"]
            )
            yield running
        assert compiled == []


def assert_follows_transformers(model, asks, replies):
    for request, reply in zip(asks, replies, strict=True):
        sampling, prompt, ids = request.sampling, list(request.token_ids), reply.token_ids
        assert len(ids) == request.max_tokens or ids[-1] in sampling.stop_token_ids
        logits = logits_of(model, prompt, ids, PROMISED)[:, : len(tokenizer_of(model))]
        sampling = type(sampling).FromString(sampling.SerializeToString())
        sampling.ClearField("logprobs")
        answer = [SampledToken(token_id=one) for one in ids]
        assert_answer_follows(logits, sampling, prompt, answer)


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", "ngram")]
    + [("llama", "draft_model"), ("gemma2", "ngram"), ("qwen3_5_text", "ngram")] * FULL_SIZE,
)
def test_draft_tokens_change_no_answer(tmp_path, family, method):
    """The draft model is the model itself, which is right but for penalties and biases."""
    model = save_family(tmp_path, family, **few_layers(family, 2 if FULL_SIZE else 1))
    flags = {"speculative_model": str(model)} if method == "draft_model" else {}
    with drafting(model, speculative_method=method, **flags) as running:
        assert_follows_transformers(model, ASKS, running.generate(*ASKS))
        for some in (ASKS[:1], ASKS[1:2], ASKS[:3]) if FULL_SIZE else ():
            assert_follows_transformers(model, some, running.generate(*some))

        before, right = running.passes, {"logit_bias": {9: 100}} if method == "ngram" else {}
        sampled = [ask([9] * 4, 2 * LONG, temperature=1, seed=3, **right)]
        assert_follows_transformers(model, sampled, running.generate(*sampled))
        assert running.passes - before < LONG * (0.7 if FULL_SIZE else 1.2)


@pytest.mark.full_size
def test_rejected_drafts_are_proposed_ever_more_rarely(tied_model):
    with drafting(tied_model, speculative_method="ngram") as running:
        verifier, widths = running.runners[0]._on_device.verifier, []
        launch = verifier.launch
        verifier.launch = lambda *given: widths.append(given[1]) or launch(*given)
        running.generate(ask([3, 4], 200, temperature=100, seed=1))
    assert 5 < len(widths) < 40


@pytest.mark.full_size
@pytest.mark.parametrize("family", HEADS)
def test_an_mtp_head_drafts_what_transformers_would(tmp_path, family):
    """It is so hot that the noise, which the head gets too, decides many tokens and not all."""
    model, expected_logits = save_with_head(tmp_path, family, **WITHOUT_TIES.get(family, {}))
    asks = [ask(range(3, 3 + length), 40, temperature=6, seed=1) for length in (70, 1, 45)]
    with drafting(model, speculative_method="mtp") as running:
        replies, before = running.generate(*asks), running.passes
        assert_follows_transformers(model, asks, replies)
        assert_follows_transformers(model, asks[:1], running.generate(asks[0]))
        assert 40 / 3 < running.passes - before < 36  # drafts were both accepted and rejected

    with drafting(model, speculative_method="mtp", enforce_eager=True) as running:
        head, logits, proposals = running.runners[0]._on_device.proposer, [], []
        propose, logits_of_head = head.propose, head._executor.logits
        head._executor.logits = lambda x: logits.append(logits_of_head(x)) or logits[-1].clone()

        def recorded(inputs, width):
            drafts = propose(inputs, width)
            proposals.extend((int(inputs.positions), drafts[0, :n].tolist()) for n in range(width))
            return drafts

        head.propose = recorded
        tokens = [*asks[0].token_ids, *running.generate(asks[0])[0].token_ids]
    for (position, drafts), ours in list(zip(proposals, logits, strict=True))[:16]:
        expected = expected_logits(tokens[: position + 1], drafts)
        assert (ours[0].cpu() - expected).abs().max() < PROMISED


def test_the_device_finds_the_ngrams_that_the_host_does():
    rng, proposer, matches = random.Random(0), DeviceNgrams(8, StepLimits(8, 8, 64), 5, DEVICE), 0
    for _ in range(20):
        texts = [array("q", rng.choices(range(3), k=rng.randint(1, 60))) for _ in range(8)]
        sequences = [SimpleNamespace(tokens=text) for text in texts]
        proposer.enter(sequences)
        positions = torch.tensor([len(text) - 1 for text in texts], device=DEVICE)
        drafts = proposer.propose(PassInputs(None, None, positions, None, None), 5).tolist()
        for ours, expected in zip(drafts, ngram_drafts(sequences, [5] * 8), strict=True):
            assert ours == expected or (not expected and set(ours) <= {0, 1, 2})
            matches += bool(expected)
    assert 50 < matches < 160
