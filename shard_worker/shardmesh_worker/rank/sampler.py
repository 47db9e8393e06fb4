"""From logits to tokens: penalties, the draw, and log-probabilities."""

import hashlib
import struct

import numpy as np
import torch
from torch import Tensor

from shardmesh_protos.v1.tokens_pb2 import SampledToken
from shardmesh_worker.backends.interface import Backend, Draw, Rows
from shardmesh_worker.rank.sequence import Sequence

# Stands for "impossible", because JSON has no infinity.
_LOWEST_LOGPROB = -9999.0


def sample(backend: Backend[Rows], logits: Tensor, sequences: list[Sequence]) -> list[SampledToken]:
    """Pick each sequence's next token. Overwrites `logits`."""
    logprobs = {}
    for row, sequence in enumerate(sequences):
        if sequence.sampling.HasField("logprobs"):
            logprobs[row] = _logprobs(logits[row])
        _penalize(logits, row, sequence)
    token_ids = backend.sample(logits, [_draw(sequence) for sequence in sequences])

    tokens = [SampledToken(token_id=token_id) for token_id in token_ids]
    for row, values in logprobs.items():
        top = values.topk(min(sequences[row].sampling.logprobs, len(values)))
        tokens[row].logprob = float(values[token_ids[row]])
        tokens[row].top_token_ids.extend(top.indices.tolist())
        tokens[row].top_logprobs.extend(top.values.tolist())
    return tokens


def _logprobs(logits: Tensor) -> Tensor:
    return logits.log_softmax(0).nan_to_num_(nan=_LOWEST_LOGPROB, neginf=_LOWEST_LOGPROB)


def _draw(sequence: Sequence) -> Draw:
    sampling = sequence.sampling
    source = struct.pack("<qII", sampling.seed, sampling.choice, len(sequence.tokens))
    key = int.from_bytes(hashlib.blake2b(source, digest_size=8).digest())
    return Draw(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, key)


def _penalize(logits: Tensor, row: int, sequence: Sequence) -> None:
    sampling = sequence.sampling
    if (factor := sampling.repetition_penalty) != 1:
        seen = torch.tensor(np.unique(sequence.tokens), device=logits.device)
        values = logits[row, seen]
        logits[row, seen] = torch.where(values > 0, values / factor, values * factor)
    if sampling.presence_penalty or sampling.frequency_penalty:
        generated = np.unique(sequence.tokens[sequence.prompt_length :], return_counts=True)
        ids, counts = (torch.tensor(part, device=logits.device) for part in generated)
        logits[row, ids] -= counts * sampling.frequency_penalty + sampling.presence_penalty
