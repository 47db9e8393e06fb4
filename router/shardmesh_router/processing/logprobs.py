"""Log-probabilities, held in columns. As objects they would take 300 bytes each."""

from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardmesh_protos.v1.tokens_pb2 import SampledToken


class Logprob(NamedTuple):
    token_id: int
    raw: bytes
    logprob: float
    rank: int

    @property
    def token(self) -> str:
        return self.raw.decode(errors="replace")


class TokenLogprobs(NamedTuple):
    chosen: Logprob
    top: list[Logprob]


class Logprobs:
    """Those of a run of tokens."""

    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self.text_offsets = array("I")  # characters of the text before each token
        self._bytes_of = bytes_of
        self._ranks = array("I")
        self._widths = array("H")  # each token has itself and its alternatives in the next two
        self._token_ids = array("I")
        self._values = array("f")

    def __len__(self) -> int:
        return len(self._ranks)

    @property
    def size(self) -> int:
        """Alternatives included."""
        return len(self._values)

    def append(self, token: SampledToken, text_offset: int) -> None:
        self.text_offsets.append(text_offset)
        self._ranks.append(token.rank)
        self._widths.append(1 + len(token.top_token_ids))
        self._token_ids.extend((token.token_id, *token.top_token_ids))
        self._values.extend((token.logprob, *token.top_logprobs))

    def extend(self, other: "Logprobs") -> None:
        self.text_offsets += other.text_offsets
        self._ranks += other._ranks
        self._widths += other._widths
        self._token_ids += other._token_ids
        self._values += other._values

    def chosen(self) -> Iterator[Logprob]:
        place = 0
        for rank, width in zip(self._ranks, self._widths, strict=True):
            yield self._at(place, rank)
            place += width

    def __iter__(self) -> Iterator[TokenLogprobs]:
        place = 0
        for chosen, width in zip(self.chosen(), self._widths, strict=True):
            yield TokenLogprobs(chosen, [self._at(place + rank, rank) for rank in range(1, width)])
            place += width

    def _at(self, place: int, rank: int) -> Logprob:
        token_id = self._token_ids[place]
        return Logprob(token_id, self._bytes_of(token_id), self._values[place], rank)
