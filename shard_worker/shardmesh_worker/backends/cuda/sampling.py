"""Sampling on the GPU."""

import math
import struct
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from shardmesh_worker.backends.cuda.kernels import sampling as kernels
from shardmesh_worker.backends.cuda.kernels.launching import launch
from shardmesh_worker.backends.interface import Bias, Choice, Mask, Sampler
from shardmesh_worker.backends.staging import Staging, start_upload

_SEARCHED_SEGMENTS, _PART_SEGMENTS = 128, 32  # at a time
# A choice, packed in one call since a step has hundreds.
_pack_choice = struct.Struct("=4fQ4fi").pack
_CHOICE = np.dtype([("draw", "4f"), ("key", "Q"), ("rest", "4f"), ("sampler_row", "i")])


class TritonSampler(Sampler):
    def __init__(self, device: torch.device, vocabulary: int, rows: int) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._vocabulary = vocabulary
        self._segments = math.ceil(vocabulary / kernels.SEGMENT.value)
        self._padded = triton.next_power_of_2(self._segments)
        self._part_segments = min(self._padded, _PART_SEGMENTS)
        self._parts = math.ceil(self._segments / self._part_segments)
        self.last_tokens = zeros(rows, dtype=torch.int64)
        self._history = zeros(rows, vocabulary)
        self._biases = zeros(rows, vocabulary, dtype=torch.float32)
        self._everything = np.full(math.ceil(vocabulary / 8), 0xFF, np.uint8)
        self._allowed = torch.tensor(self._everything, device=device).repeat(rows, 1)
        self._masks: list[Mask | None] = [None] * rows  # what `_allowed` holds
        self._maxima = zeros(rows, self._segments, dtype=torch.float32)
        self._masses = zeros(rows, self._segments, dtype=torch.float32)
        self._listed = zeros(rows, self._segments)
        self._floors = zeros(rows, dtype=torch.float32)
        self._scores = zeros(rows, self._parts, dtype=torch.float32)
        self._winners = zeros(rows, self._parts)
        self._inputs = Staging(
            device,
            sampler_rows=(torch.int32, (rows,)),
            keys=(torch.uint64, (rows,)),
            settings=(torch.float32, (rows, 8)),
        )

    def load_history(self, row: int, token_ids: Tensor, prompt_length: int) -> None:
        ids, seen = start_upload(token_ids, self._history.device), self._history[row]
        generated = ids[prompt_length:]
        seen.zero_().index_fill_(0, ids[:prompt_length], 1)
        seen.index_add_(0, generated, torch.full_like(generated, 2, dtype=seen.dtype))

    def load_bias(self, row: int, bias: Bias) -> None:
        token_ids, values = (start_upload(part, self._biases.device) for part in bias)
        self._biases[row].zero_().index_copy_(0, token_ids, values)

    def restrict(self, masks: Mapping[int, Mask | None]) -> None:
        """Only a new mask is copied."""
        new = {row: mask for row, mask in masks.items() if mask is not self._masks[row]}
        if not new:
            return
        for row, mask in new.items():
            self._masks[row] = mask
        bits = np.stack([self._everything if mask is None else mask for mask in new.values()])
        parts = torch.tensor(list(new)), torch.from_numpy(bits)
        self._allowed.index_copy_(0, *(start_upload(one, self._allowed.device) for one in parts))

    def begin_step(self, choices: Sequence[Choice]) -> None:
        packed = [
            _pack_choice(*one.draw + one.penalties + (one.is_biased, one.sampler_row))
            for one in choices
        ]
        columns = np.frombuffer(b"".join(packed), _CHOICE)
        self._inputs.send(
            sampler_rows=columns["sampler_row"],
            keys=columns["key"],
            settings=np.hstack([columns["draw"], columns["rest"]]),
        )

    def pick(self, logits: Tensor, out: Tensor, keys: Tensor | None = None) -> None:
        """`keys` stand in for those of the choices."""
        rows, inputs, sizes = len(logits), self._inputs, (self._vocabulary, self._segments)
        settings, summaries = inputs["settings"], (self._maxima, self._masses)
        launch(kernels.adjust_logits, rows, self._parts)(
            *(logits, self._history, self._biases, self._allowed, inputs["sampler_rows"]),
            *(settings, *summaries, *sizes, self._part_segments),
        )
        launch(kernels.find_floors, rows)(
            *(logits, settings, *summaries, self._listed, self._floors),
            *(*sizes, self._padded, min(self._padded, _SEARCHED_SEGMENTS)),
            num_warps=16,
        )
        launch(kernels.sample_parts, rows, self._parts)(
            *(
                logits,
                settings,
                inputs["keys"] if keys is None else keys,
                self._maxima,
                self._floors,
            ),
            *(self._scores, self._winners, *sizes, self._part_segments),
        )
        launch(kernels.pick_best, rows)(
            *(self._scores, self._winners, out),
            *(self._parts, triton.next_power_of_2(self._parts)),
            num_warps=1,
        )

    def remember(self, tokens: Tensor, is_kept: Tensor | None = None) -> None:
        """Tokens that are not kept go to the last row, which is the padding's."""
        rows = self._inputs["sampler_rows"]
        if is_kept is not None:
            rows = rows[: len(tokens)].where(is_kept, len(self.last_tokens) - 1)
        launch(kernels.remember, len(tokens))(
            tokens, rows, self.last_tokens, self._history, self._vocabulary, num_warps=1
        )
