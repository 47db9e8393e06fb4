"""Comparisons with a reference that allow a near tie to fall the other way, and nothing else.

A GPU sums in an order of its own, which also changes with the batch size. So a token or an expert
may differ from the reference's. The reference then follows our choice, and checks that logits
within `ERROR` of its own would have made it.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from shardmesh_protos.v1.membership_pb2 import Admission
from shardmesh_worker.backends.cuda.moe import Moe
from shardmesh_worker.backends.reference import ReferenceBackend
from shardmesh_worker.runner.sequence import Sequence

ERROR = 0.01  # of one logit, with float32 activations and the float16 KV cache
_ALL_EXPERTS = {"num_experts_per_tok": 8, "topk_group": 4}
_ALL_TOKENS = _ALL_EXPERTS | {"index_topk": 512}
# `FollowedRouting` cannot follow these families' choices, so they choose everything.
WITHOUT_TIES = {
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "nemotron_h"], _ALL_EXPERTS),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], _ALL_TOKENS),
    **{family: {"num_experts_per_tok": 6} for family in ("gpt_oss", "minimax_m2")},
    "gemma4_text": {"top_k_experts": 6},
}
_SAMPLER = ReferenceBackend(torch.device("cpu"))


def reference_token(logits, sampling, prompt, earlier):
    admission = Admission(token_ids=prompt + earlier, prompt_length=len(prompt), sampling=sampling)
    admission.cached_tokens = len(admission.token_ids)
    sequence, sampler = Sequence(admission, 0, 1, None), _SAMPLER.sampler(len(logits), rows=1)
    sampler.load_history(0, torch.tensor(prompt + earlier), len(prompt))
    if sequence.bias:
        sampler.load_bias(0, sequence.bias)
    sampler.restrict({0: sequence.allowed(len(logits))})
    sampler.begin_step([sequence.choice()])
    sampler.pick(logits[None].clone(), token := torch.zeros(1))
    return int(token)


def can_sample(token, logits, *request):
    """Whether the reference picks `token`, from these logits or with each moved by ERROR."""
    if (rival := reference_token(logits, *request)) == token:
        return True
    ids = torch.arange(len(logits))
    raised = [
        ids == token,  # it wins, or gets into top-k
        logits <= logits[token],  # it gets into top-p
        ids != rival,  # the rival drops out of top-k
        logits > logits[rival],  # the rival drops out of top-p
    ]
    moved = (logits + torch.where(which, ERROR, -ERROR) for which in raised)
    return any(reference_token(one, *request) == token for one in moved)


def assert_answer_follows(logits, sampling, prompt, answer):
    """`logits` are the reference's for each token of the answer, given its earlier ones."""
    ids = [token.token_id for token in answer]
    for place, (row, token) in enumerate(zip(logits, answer, strict=True)):
        assert can_sample(token.token_id, row, sampling, prompt, ids[:place]), (
            f"Token {place} differs by more than a near tie"
        )
        if sampling.HasField("logprobs"):
            expected, top = row.log_softmax(0), torch.tensor(token.top_logprobs)
            assert abs(token.logprob - expected[token.token_id]) <= 2 * ERROR
            for others in (expected.topk(sampling.logprobs).values, expected[token.top_token_ids]):
                torch.testing.assert_close(top, others, rtol=0, atol=2 * ERROR)


@contextlib.contextmanager
def recorded_routing():
    """Gives a list that gets the experts that each of a whole model's routers chooses."""

    def record(moe, logits, chosen):
        weights = choose(moe, logits, chosen)
        choices.append(chosen.cpu().long())
        return weights

    choose, choices = Moe._launch_choice, []
    with mock.patch.object(Moe, "_launch_choice", record):
        yield choices


class FollowedRouting(TorchFunctionMode):
    """Makes routers, which take the `topk` of a softmax, choose these experts in turn."""

    def __init__(self, choices):
        super().__init__()
        self.choices = list(choices)

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        weights, chosen = arguments[0], self.choices.pop(0)
        assert chosen.shape == result.indices.shape
        best_left_out = weights.scatter(1, chosen, 0).amax(1)
        lead = (best_left_out / weights.gather(1, chosen).amin(1)).log()
        assert lead.max() <= 2 * ERROR, "An expert differs by more than a near tie"
        return weights.gather(1, chosen), chosen
