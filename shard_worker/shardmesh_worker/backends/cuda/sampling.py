"""Sampling on the device, which keeps all that depends on a sequence's last token."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from shardmesh_worker.backends.cuda import sampling_kernels as kernels
from shardmesh_worker.backends.cuda.staging import Staging, start_upload
from shardmesh_worker.backends.interface import Bias, Draw, Mask, Penalties

_SEARCH_BLOCK = 8192
_HEAT_BLOCK = 2048


class Choice(NamedTuple):
    """One token to pick, for the sequence in a seat."""

    seat: int
    draw: Draw
    penalties: Penalties
    is_biased: bool = False

    @property
    def settings(self) -> tuple[float, ...]:
        """The kernels read these by their order."""
        draw = self.draw
        return draw.temperature, draw.top_k, draw.top_p, draw.min_p, *self.penalties, self.is_biased


class Sampler:
    def __init__(self, device: torch.device, vocabulary: int, rows: int, seats: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._vocabulary = vocabulary
        whole = triton.next_power_of_2(vocabulary)
        self._search_block, self._heat_block = min(whole, _SEARCH_BLOCK), min(whole, _HEAT_BLOCK)
        self._heats = math.ceil(vocabulary / self._heat_block)
        self._last_tokens = zeros(seats)
        self._history = zeros(seats, vocabulary)
        self._biases = zeros(seats, vocabulary, dtype=torch.float32)
        self._everything = np.full(math.ceil(vocabulary / 8), 0xFF, np.uint8)
        self._allowed = torch.tensor(self._everything, device=device).repeat(seats, 1)
        self._masks: list[Mask | None] = [None] * seats  # what `_allowed` holds
        self._floors = zeros(rows, dtype=torch.float32)
        self._scores = zeros(rows, self._heats, dtype=torch.float32)
        self._winners = zeros(rows, self._heats)
        self._inputs = Staging(
            device,
            seats=(torch.int32, (rows,)),
            keys=(torch.uint64, (rows,)),
            settings=(torch.float32, (rows, 8)),
        )

    def load_history(self, seat: int, token_ids: Tensor, prompt_length: int) -> None:
        """Needed only by a sequence that has penalties."""
        ids, seen = start_upload(token_ids, self._history.device), self._history[seat]
        generated = ids[prompt_length:]
        seen.zero_().index_fill_(0, ids[:prompt_length], 1)
        seen.index_add_(0, generated, torch.full_like(generated, 2, dtype=seen.dtype))

    def load_bias(self, seat: int, bias: Bias) -> None:
        token_ids, values = (start_upload(part, self._biases.device) for part in bias)
        self._biases[seat].zero_().index_copy_(0, token_ids, values)

    def restrict(self, masks: Mapping[int, Mask | None]) -> None:
        """Set what these seats may sample from now on. Only a new mask is copied."""
        new = {seat: mask for seat, mask in masks.items() if mask is not self._masks[seat]}
        if not new:
            return
        for seat, mask in new.items():
            self._masks[seat] = mask
        rows = np.stack([self._everything if mask is None else mask for mask in new.values()])
        parts = torch.tensor(list(new)), torch.from_numpy(rows)
        self._allowed.index_copy_(0, *(start_upload(one, self._allowed.device) for one in parts))

    def begin_step(self, choices: Sequence[Choice]) -> None:
        self._inputs.send(
            seats=[choice.seat for choice in choices],
            keys=[choice.draw.noise_key for choice in choices],
            settings=[choice.settings for choice in choices],
        )

    def recall(self, out: Tensor) -> None:
        """Write the last token of each of the step's first seats."""
        torch.index_select(self._last_tokens, 0, self._inputs["seats"][: len(out)], out=out)

    def pick(self, logits: Tensor, out: Tensor) -> None:
        """Write a token for each row of float32 logits, which stay as they are."""
        rows, inputs = len(logits), self._inputs
        by_seat = self._history, self._biases, self._allowed
        source = logits, *by_seat, inputs["seats"], inputs["settings"]
        kernels.find_floors[rows,](
            *source, self._floors, self._vocabulary, self._search_block, num_warps=16
        )
        kernels.run_heats[rows, self._heats](
            *(*source, inputs["keys"], self._floors, self._scores, self._winners),
            *(self._vocabulary, self._heat_block),
        )
        kernels.run_final[rows,](
            *(self._scores, self._winners, out),
            *(self._heats, triton.next_power_of_2(self._heats)),
            num_warps=1,
        )

    def remember(self, tokens: Tensor) -> None:
        """Append a token to the sequence in each of the step's seats."""
        kernels.remember[len(tokens),](
            *(tokens, self._inputs["seats"], self._last_tokens, self._history, self._vocabulary),
            num_warps=1,
        )
