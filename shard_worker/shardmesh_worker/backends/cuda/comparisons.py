"""Row operations and sampling against their reference versions, on small fixed inputs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardmesh_worker.backends.cuda.operations import Versions, noise
from shardmesh_worker.backends.cuda.sampling import TritonSampler
from shardmesh_worker.backends.interface import (
    Bias,
    Choice,
    Draw,
    Penalties,
    Sampler,
)
from shardmesh_worker.backends.reference import ReferenceBackend

# Errors count against the largest value of their row.
_ALLOWED_ROUNDINGS = 4
_LEAST_ALLOWED = 0.01

# All but the first are so hot that they would give nearly any token without their filters.
_DRAWS = (
    Draw(0, 0, 1, 0, 0),
    Draw(20, 0, 1, 0, 0x9E3779B97F4A7C15),
    Draw(20, 9, 0.7, 0, 0xBF58476D1CE4E5B9),
    Draw(20, 0, 1, 0.9, 0x94D049BB133111EB),
)


class Mismatch(Exception):
    """The message ends a sentence."""


def compare_rows(versions: Versions, arguments: Sequence[Tensor], dtype: torch.dtype) -> None:
    """The reference version gets the same values in float32."""
    wide = [x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True) for x in arguments]
    ours, expected = versions.kernel(*arguments), versions.reference(*wide)
    for mine, theirs in zip((ours, *arguments), (expected, *wide), strict=True):
        if mine is None:
            continue
        if mine.is_floating_point():
            require_close(mine, theirs, dtype, "results")
        elif float((mine != theirs).sum()):
            raise Mismatch("indices differ")


def compare_sampling(device: torch.device, vocabulary: int) -> None:
    """Noise is a hash of the key and the token, so both versions must pick the same tokens."""
    ours = _sampled(TritonSampler(device, vocabulary, len(_DRAWS)), device, vocabulary)
    expected = _sampled(
        ReferenceBackend(device).sampler(vocabulary, len(_DRAWS)), device, vocabulary
    )
    if ours != expected:
        raise Mismatch(f"the tokens {ours} were picked instead of {expected}")


def _sampled(sampler: Sampler, device: torch.device, vocabulary: int) -> list[int]:
    """A token for each draw, the same as kept for the next step, and one of that step."""
    logits = 3 * noise(len(_DRAWS), vocabulary)
    # Of the greedy row's best, the first three are put off in turn, so that each way must work.
    banned, biased, repeated = logits[0].argsort(descending=True)[torch.arange(3) % vocabulary]
    rows = list(reversed(range(len(_DRAWS))))
    choices = [Choice(row, draw, Penalties()) for row, draw in zip(rows, _DRAWS, strict=True)]
    choices[0] = Choice(rows[0], _DRAWS[0], Penalties(2, 4, 4), is_biased=True)
    mask = np.packbits(np.arange(vocabulary) != int(banned), bitorder="little")
    sampler.restrict({rows[0]: mask})
    sampler.load_bias(rows[0], Bias(biased[None], torch.tensor([-9.0])))
    sampler.load_history(rows[0], repeated[None], prompt_length=1)

    logits = logits.to(device)
    first, second = (logits.new_zeros(len(choices), dtype=torch.int64) for _ in range(2))
    sampler.begin_step(choices)
    sampler.pick(logits.clone(), first)
    # A wrong kernel's token must not become an address.
    sampler.remember(first.clamp(0, vocabulary - 1))
    sampler.begin_step(choices[:1])
    sampler.pick(logits[:1], second[:1])
    return torch.cat([first, sampler.last_tokens, second[:1]]).tolist()


def require_close(ours: Tensor, expected: Tensor, dtype: torch.dtype, what: str) -> None:
    is_number = expected.isfinite()  # else the checkpoint is at fault
    expected = expected.float().where(is_number, 0)
    largest = expected.abs().amax(-1, keepdim=True).clamp(min=torch.finfo(dtype).tiny)
    error = float(((ours.float() - expected).abs() / largest).where(is_number, 0).max())
    allowed = max(_ALLOWED_ROUNDINGS * torch.finfo(dtype).eps, _LEAST_ALLOWED)
    if not math.isfinite(error):
        raise Mismatch(f"{what} are not finite")
    if error > allowed:
        raise Mismatch(f"{what} are off by {error:.1%}, where rounding explains {allowed:.1%}")
