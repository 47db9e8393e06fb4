"""What a rank keeps of a request. All of it can be rebuilt from the token ids."""

import struct
from array import array
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from shardmesh_models.sharding import BLOCK_TOKENS
from shardmesh_protos.v1.membership_pb2 import Admission
from shardmesh_protos.v1.tokens_pb2 import ImageInput
from shardmesh_worker.backends.interface import Bias, Choice, Draw, Mask, Penalties
from shardmesh_worker.model.inputs import ImageKv
from shardmesh_worker.model.kv_cache import SequenceSpan
from shardmesh_worker.sampling.grammars import Grammars, GrammarState
from shardmesh_worker.sampling.masks import TokenRules, narrowed

_pack_position, _unpack_key = struct.Struct("<I").pack, struct.Struct(">Q").unpack
# A third of the time of a named tuple's constructor, which a step calls hundreds of times.
_new = tuple.__new__


class _Image(NamedTuple):
    """Each read of a message's bytes would copy them."""

    data: bytes
    starts: list[int]
    tile_tokens: int
    columns: int

    @classmethod
    def of(cls, image: ImageInput) -> Self:
        return cls(image.data, list(image.starts), image.tile_tokens, image.columns)

    def overlap(self, tile: int, span: SequenceSpan) -> range:
        """The positions that a tile has in a span."""
        start = self.starts[tile]
        return range(
            max(start, span.start), min(start + self.tile_tokens, span.start + span.length)
        )


@dataclass
class Drafting:
    """How speculation has gone for a sequence."""

    computed: int  # tokens whose keys and values the draft model has
    width: int = 3  # tokens to propose next
    misses: int = 0  # passes in a row in which none was accepted
    pause: int = 0  # passes that are still to go without a draft
    state: Any = None  # the MTP head's, from which the next draft token comes


class Sequence:
    def __init__(
        self, admission: Admission, sampler_row: int, tables: int, grammars: Grammars | None
    ) -> None:
        """Only the rank that picks its tokens has `grammars`."""
        sampling = admission.sampling
        self.id = admission.sequence_id
        self.sampler_row = sampler_row
        # On a GPU, sampled tokens are appended only for speculation, and a pass late.
        self.tokens = array("q", admission.token_ids)
        self.computed = admission.cached_tokens  # the position at which its next chunk starts
        self.prompt_length = admission.prompt_length
        self.admitted_length = len(self.tokens)
        self.drafting = Drafting(self.computed)
        self.penalties = Penalties(
            sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        )
        # How many to report beside each token. None: no log-probabilities at all.
        self.alternatives = sampling.logprobs if sampling.HasField("logprobs") else None
        self.prompt_alternatives = sampling.prompt_logprobs
        self.tables = [array("i") for _ in range(tables)]
        self.state_slot = admission.state.slot
        self.adapter_slot = admission.adapter_slot
        self.unpooled_tokens = sampling.unpooled_tokens
        self.states: list[torch.Tensor] = []  # of its earlier chunks, if they are all pooled
        self._snapshots = dict(admission.state.snapshots)
        self.images = list(map(_Image.of, admission.images))
        self.image_kvs: list[ImageKv] = []  # one for each, once layers have attended to them
        self.image_features: torch.Tensor | None = None  # of the image that its last chunk cut
        self.grids = [image for image in self.images if image.columns]  # those with M-RoPE
        self._rope = _mrope_positions(self.grids) if self.grids else None
        self.bias: Bias | None = None
        self.grammar: GrammarState | None = None
        if sampling.logit_bias:
            token_ids, values = zip(*sampling.logit_bias.items(), strict=True)
            self.bias = Bias(torch.tensor(token_ids), torch.tensor(values))
        if grammars and admission.grammar_id:
            self.grammar = grammars.state(admission.grammar_id, self.tokens[self.prompt_length :])
        self.end = 0  # it may compute up to here, by its blocks and until it ends
        self._last_end = admission.max_length - 1
        self._scores_prompt = sampling.HasField("prompt_logprobs")
        self._shaping = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        self._noise = blake2b(struct.pack("<qI", sampling.seed, sampling.choice), digest_size=8)
        self.rules = TokenRules(sampling, self.tokens[self.prompt_length :])
        self._stop_tokens = tuple(sampling.stop_token_ids)
        self._shortest = self.prompt_length + sampling.min_tokens
        self.has_final_mask = False  # `allowed` would give the same again
        self._has_token_rules = bool(admission.grammar_id) or self.rules.needs_tokens
        self._is_greedy = not sampling.temperature  # then it needs no noise
        draw = Draw(*self._shaping, 0)
        self._choice = Choice(sampler_row, draw, self.penalties, self.bias is not None)

    @property
    def is_decoding(self) -> bool:
        return self.computed >= self.admitted_length

    @property
    def takes_device_drafts(self) -> bool:
        """Whether a GPU can draw several of its tokens in one graph, without the host."""
        is_plain = self.alternatives is None and not self._has_token_rules and not self.image_kvs
        return is_plain and self.is_decoding and self.computed >= self._shortest

    @property
    def room(self) -> int:
        """How many more tokens it may compute."""
        return max(0, self.end - self.computed)

    def append(self, token_ids: list[int]) -> None:
        self.tokens.extend(token_ids)
        if token_ids[-1] in self._stop_tokens:
            self.end = self._last_end = 0

    def add_blocks(self, blocks: list[int]) -> None:
        for index, table in enumerate(self.tables):
            table.extend(blocks[index :: len(self.tables)])
        self.end = min(len(self.tables[0]) * BLOCK_TOKENS, self._last_end)

    def next_token_span(self) -> SequenceSpan:
        if self._rope is not None:
            return self.span(1, [])
        fields = self.computed, 1, self.tables, self.state_slot, (), None, self.adapter_slot
        return _new(SequenceSpan, fields)

    def span(self, length: int, drafts: list[tuple[int, int]]) -> SequenceSpan:
        """Its next tokens, and then drafts, of which each has a slot for the state before it."""
        start, saves = self.computed, drafts
        if self._snapshots and not self.is_decoding:
            saves = [
                (at - start, to) for at, to in self._snapshots.items() if 0 < at - start <= length
            ]
        length += len(drafts)
        rope = None if self._rope is None else _rope_positions(self._rope, start, length)
        return SequenceSpan(
            start, length, self.tables, self.state_slot, saves, rope, self.adapter_slot
        )

    def choice(self) -> Choice:
        """The same object for each token, since a new one would cost more than its noise."""
        if not self._is_greedy:
            self._choice.draw = self.draw(self.computed)
        return self._choice

    def draw(self, position: int) -> Draw:
        noise = self._noise.copy()
        noise.update(_pack_position(position))
        return _new(Draw, self._shaping + _unpack_key(noise.digest()))

    def noise_keys(self, first: int, count: int) -> list[int]:
        """For so many positions. None at all if it is greedy."""
        return [self.draw(first + n).noise_key for n in range(0 if self._is_greedy else count)]

    def allowed(self, vocab_size: int) -> Mask | None:
        """None allows all. Waits for the mask that the grammar has started."""
        banned = self._stop_tokens if self.computed < self._shortest else ()
        mask = self.rules.mask(vocab_size, banned)
        self.has_final_mask = not banned and not self._has_token_rules
        if not self.grammar or (bits := self.grammar.mask()) is None:
            return mask
        # A grammar that has nothing more to say wins over min_tokens.
        for others in (mask, self.rules.mask(vocab_size, ())):
            if (both := narrowed(bits, vocab_size, others)) is not None:
                return both
        self.grammar.fault = "no token of this model fits it here"
        return mask

    def scored(self, length: int) -> range:
        """The prompt's positions that its next chunk scores. Each row scores the next token."""
        end = min(self.computed + length + 1, self.prompt_length) if self._scores_prompt else 0
        return range(self.computed + 1, end)


def _rope_positions(known: NDArray[np.int32], start: int, length: int) -> NDArray[np.int32]:
    wanted = np.arange(start, start + length, dtype=np.int32)
    nearest = np.minimum(wanted, known.shape[1] - 1)  # after that, only text follows
    positions: NDArray[np.int32] = known.take(nearest, axis=1) + (wanted - nearest)
    return positions


def _mrope_positions(images: list[_Image]) -> NDArray[np.int32]:
    """[axis, token], up to the first token after the last image.

    An image's tokens share a time and add their row and column. Text goes on after the largest.
    """
    parts, done, position = [], 0, 0
    for image in images:
        text = image.starts[0] - done
        parts.append(np.tile(position + np.arange(text), (3, 1)))
        shape = 1, image.tile_tokens // image.columns, image.columns
        parts.append(position + text + np.indices(shape).reshape(3, -1))
        done += text + image.tile_tokens
        position += text + max(shape)
    return np.concatenate([*parts, np.full((3, 1), position)], axis=1, dtype=np.int32)
