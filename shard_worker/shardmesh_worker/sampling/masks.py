"""Which tokens may be sampled: a bit for each, the lowest token in the lowest bit."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from shardmesh_protos.v1.tokens_pb2 import Sampling
from shardmesh_worker.backends.interface import Mask


class TokenRules:
    """A request's allowed tokens and bad words."""

    def __init__(self, sampling: Sampling, generated: Sequence[int]) -> None:
        # Tokens that have been sampled since the last mask. A call may wait for the GPU.
        self.unread: list[Callable[[], int]] = []
        self._first_padding = sampling.first_padding
        self._allowed = np.array(sampling.allowed_token_ids, np.int64)
        self._endings: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
        for word in sampling.bad_words:
            self._endings.setdefault(tuple(word.token_ids[:-1]), []).append(word.token_ids[-1])
        self._lengths = sorted({*map(len, self._endings)})
        self.needs_tokens = any(self._lengths)
        self._recent = tuple(generated[-self._lengths[-1] :]) if self.needs_tokens else ()
        self._last: tuple[tuple[int, ...], Mask] | None = None  # a GPU copies only new masks

    def mask(self, vocab_size: int, banned: tuple[int, ...]) -> Mask | None:
        """Bans that would leave none of the allowed tokens are lifted."""
        if self.unread:
            self._recent = (*self._recent, *(token() for token in self.unread))[
                -self._lengths[-1] :
            ]
            self.unread = []
        for length in self._lengths:
            if length <= len(self._recent):
                banned += tuple(self._endings.get(self._recent[len(self._recent) - length :], ()))
        if not self._allowed.size:
            return all_but(vocab_size, self._first_padding, banned)
        if not self._last or self._last[0] != banned:
            left = np.setdiff1d(self._allowed, banned) if banned else self._allowed
            allowed = np.zeros(vocab_size, bool)
            allowed[left if left.size else self._allowed] = True
            self._last = banned, np.packbits(allowed, bitorder="little")
        return self._last[1]


@functools.lru_cache(maxsize=64)
def all_but(vocab_size: int, first_padding: int, banned: tuple[int, ...]) -> Mask | None:
    """None if that is every token. A ban that would leave none is lifted."""
    if not first_padding and not banned:
        return None
    allowed = np.arange(vocab_size) < (first_padding or vocab_size)
    allowed[list(banned)] = False
    if not allowed.any():
        return all_but(vocab_size, first_padding, ())
    return np.packbits(allowed, bitorder="little")


def narrowed(bits: bytes, vocab_size: int, others: Mask | None) -> Mask | None:
    """The tokens of a grammar's mask that `others` allows too, or None if there are none."""
    mask = np.frombuffer(bits, np.uint8, count=-(-vocab_size // 8))
    both = mask if others is None else mask & others
    return both if both.any() else None
