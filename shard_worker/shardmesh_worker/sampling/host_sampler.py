"""The sampler of the back ends that pick tokens while the host waits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardmesh_worker.backends.interface import (
    Backend,
    Bias,
    Choice,
    Draw,
    Mask,
    Penalties,
    Sampler,
)
from shardmesh_worker.sampling.token_counts import TokenCounts


class HostSampler(Sampler):
    def __init__(
        self, draw: Callable[[Tensor, Sequence[Draw]], list[int]], backend: Backend[Any], rows: int
    ) -> None:
        """`draw` picks a token from each row of logits."""
        self.last_tokens = backend.indices([0] * rows)
        self._draw = draw
        self._backend = backend
        self._counts: dict[int, tuple[TokenCounts, TokenCounts]] = {}  # all, and the answer's
        self._biases: dict[int, Bias] = {}
        self._masks: dict[int, Mask | None] = {}

    def load_history(self, row: int, token_ids: Tensor, prompt_length: int) -> None:
        ids = token_ids.tolist()
        self._counts[row] = TokenCounts(ids), TokenCounts(ids[prompt_length:])

    def load_bias(self, row: int, bias: Bias) -> None:
        self._biases[row] = Bias(*(part.to(self._backend.device) for part in bias))

    def restrict(self, masks: Mapping[int, Mask | None]) -> None:
        self._masks.update(masks)

    def begin_step(self, choices: Sequence[Choice]) -> None:
        self._choices = choices

    def pick(self, logits: Tensor, out: Any) -> None:
        for index, choice in enumerate(self._choices):
            row, penalties = choice.sampler_row, choice.penalties
            if choice.is_biased:
                logits[index, self._biases[row].token_ids] += self._biases[row].values
            if penalties != Penalties():
                _penalize(logits[index], penalties, *self._counts[row])
            if (mask := self._masks.get(row)) is not None:
                barred = np.unpackbits(~mask, count=logits.shape[1], bitorder="little").view(bool)
                logits[index].masked_fill_(torch.from_numpy(barred).to(logits.device), -torch.inf)
        out[:] = self._backend.indices(self._draw(logits, [one.draw for one in self._choices]))

    def remember(self, tokens: Any) -> None:
        self.last_tokens[[choice.sampler_row for choice in self._choices]] = tokens
        for choice, token in zip(self._choices, tokens.tolist(), strict=True):
            for counts in self._counts.get(choice.sampler_row, ()):
                counts.add(token)


def _penalize(
    logits: Tensor, penalties: Penalties, every: TokenCounts, answer: TokenCounts
) -> None:
    factor, presence, frequency = penalties
    if factor != 1:
        values = logits[seen := every.tensors(logits.device)[0]]
        logits[seen] = torch.where(values > 0, values / factor, values * factor)
    if presence or frequency:
        ids, counts = answer.tensors(logits.device)
        logits[ids] -= counts * frequency + presence
