import pytest
import torch

from shardmesh_models.sharding import StateHeads
from shardmesh_worker.backends.interface import Recurrence, StateSpan
from tests.gpu.device import FULL_SIZE, HALF_TYPES, OWN, REFERENCE, assert_close, backend, randn

HEADS = [StateHeads(2, 2, 12, 20, 4, True), StateHeads(1, 2, 100, 20, 3, False)]
if FULL_SIZE:
    HEADS += [StateHeads(4, 2, 128, 128, 4, True), StateHeads(2, 8, 128, 64, 4, False)]
LONG = 300 if FULL_SIZE else 37


class Pair:
    """The kernels beside the reference. Our slots start full of NaN."""

    def __init__(self, heads, dtype, layers=2, slots=5):
        self.both = [
            one.recurrent_state(heads, layers, slots)
            for one in (backend(dtype, gpu=OWN), REFERENCE)
        ]
        for memory in (self.both[0]._states, self.both[0]._histories):
            memory.fill_(torch.nan)
        self.heads, self.dtype = heads, dtype
        self.weights = Recurrence(
            conv=randn(heads.channels * heads.conv_size),
            conv_bias=None if heads.is_delta else randn(heads.channels),
            log_decay=randn(heads.heads) - 2,
            step_bias=randn(heads.heads),
            skip=None if heads.is_delta else randn(heads.heads),
        )

    def check(self, *spans, rate=0, repeats=False):
        heads, tokens = self.heads, sum(span.length for span in spans)
        qkv = randn(tokens, heads.channels, dtype=self.dtype)
        qkv = qkv[:1].repeat(tokens, 1) if repeats else qkv
        rates = randn(tokens, heads.heads * (1 + heads.is_delta), dtype=self.dtype) + rate
        for state in self.both:
            state.begin_step(spans)
        ours, theirs = self.both
        expected = theirs(1, self.weights, qkv.float(), rates.float())
        assert_close(ours(1, self.weights, qkv, rates), expected, self.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, HALF_TYPES[-1]], ids=str)
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_steps_snapshots_and_copies_match_the_reference(heads, dtype):
    pair = Pair(heads, dtype)
    pair.check(StateSpan(0, 1, 3), StateSpan(0, LONG, 0, [(LONG, 1), (2, 2)]))
    for state in pair.both:
        state.copy(2, 4)
    # The first two are shorter than the convolution, so older inputs stay in their histories.
    pair.check(StateSpan(1, 1, 3), StateSpan(2, 2, 4, [(1, 2)]), StateSpan(LONG, 1, 1))
    pair.check(*(StateSpan(3, 1, slot) for slot in (0, 2, 3, 4)), StateSpan(0, 1, 1))


@pytest.mark.parametrize("rate", [-20, 100])
def test_extreme_steps_neither_vanish_nor_overflow(rate):
    pair = Pair(HEADS[1], torch.float32)
    pair.weights = pair.weights._replace(skip=0 * pair.weights.skip)
    pair.check(StateSpan(0, 2, 0), rate=rate)
    Pair(HEADS[1], HALF_TYPES[-1]).check(StateSpan(0, LONG, 0), rate=rate)


def test_chunks_of_one_repeated_token_stay_exact():
    """With no decay and a beta near 1, every key of a chunk corrects all those before it."""
    pair = Pair(HEADS[0], HALF_TYPES[-1])
    pair.weights = pair.weights._replace(log_decay=pair.weights.log_decay - 20)
    pair.check(StateSpan(0, LONG, 0), rate=5, repeats=True)
