"""Turns the last states of each input into its embedding or its score."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardmesh_models.pieces import Piece
from shardmesh_models.specs.pooling import Mode, Pooling
from shardmesh_worker.runner.batch import Batch
from shardmesh_worker.runner.sequence import Sequence
from shardmesh_worker.weights.reader import WeightReader


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1.0, first + 1 + len(states), device=states.device)
    return weights @ states.float() / weights.sum()


# Each takes the states, and the position of the first.
_MODES: dict[Mode, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0].float(),
    "lasttoken": lambda states, _: states[-1].float(),
    "max": lambda states, _: states.amax(0).float(),
    "mean": lambda states, _: states.mean(0, dtype=torch.float32),
    "mean_sqrt_len_tokens": lambda states, _: states.float().sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


class Pooler:
    """It takes one input at a time, so that no result depends on its batch."""

    def __init__(self, pooling: Pooling, reader: WeightReader, device: torch.device) -> None:
        self._modes, self._is_encoder = pooling.modes, reader.model.family.is_encoder
        self._layers = {
            role: _weights(piece, reader, device)
            for role, piece in pooling.pieces(reader.shard).items()
            if reader.shard.is_last
        }
        # Then the last layer computes one row of each input.
        is_first = self._modes == ("cls",) and self._is_encoder and not pooling.excludes_prompt
        self._reads_one_row = is_first or self._modes == ("lasttoken",)

    def choose_rows(self, batch: Batch) -> None:
        batch.wants_all_states = not self._reads_one_row
        if self._reads_one_row and self._modes == ("cls",):
            ends = zip(batch.sampled_rows, batch.spans, strict=True)
            batch.sampled_rows = [last + 1 - span.length for last, span in ends]

    def pool(self, sequences: list[Sequence], batch: Batch, states: Any) -> list[Tensor]:
        """A result for each sequence whose last chunk is in the batch."""
        rows = torch.as_tensor(states)
        if self._reads_one_row:
            return [self._classified(row) for row in rows.float()]
        results = []
        for one, own in zip(sequences, rows.split([s.length for s in batch.spans]), strict=True):
            if not one.is_decoding:
                one.states.append(own.clone())  # or it would keep the whole step's
                continue
            own, one.states = torch.cat([*one.states, own]) if one.states else own, []
            first = min(one.unpooled_tokens, len(own) - 1)
            parts = [_MODES[mode](own[first:], first) for mode in self._modes]
            results.append(self._classified(torch.cat(parts) if parts[1:] else parts[0]))
        return results

    def _classified(self, state: Tensor) -> Tensor:
        if pooler := self._layers.get("pooler"):
            state = F.linear(state, *pooler).tanh()
        classifier = self._layers.get("classifier")
        return F.linear(state, *classifier) if classifier else state


def _weights(
    piece: Piece, reader: WeightReader, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    if not reader.has(piece):  # a tied head
        piece = replace(piece, module=reader.model.family.embedding)
    weights = reader.widened(piece).to(device, torch.float32, copy=True)
    if piece.kind == "head":
        weights = weights[:1] - weights[1:].sum(0)
    bias = reader.named(f"{piece.module}.bias") if piece.has_bias else None
    return weights, None if bias is None else bias.to(device, torch.float32, copy=True)
