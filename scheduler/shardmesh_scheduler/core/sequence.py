"""A request, as the planner sees it."""

import hashlib
import math
from array import array
from collections.abc import Iterable
from typing import Literal, NamedTuple

from shardmesh_models.sharding import BLOCK_TOKENS

Finish = Literal["stop", "length"]


class PromptImage(NamedTuple):
    digest: bytes
    size: int  # in bytes
    first_affected: int  # the position from which keys and values depend on it
    is_held: bool  # ranks keep its features for as long as the sequence runs


class StateSlots(NamedTuple):
    slot: int
    source: int  # the snapshot that it started from, if it had cached tokens
    snapshots: dict[int, int]  # the slots of those that it has still to take, by their lengths


class Sequence:
    """Prefill, chunking, decode and replay are all `computed` catching up with `tokens`."""

    def __init__(
        self,
        id: int,
        prompt: Iterable[int],
        max_tokens: int,
        stop_tokens: Iterable[int] = (),
        *,
        priority: int = 0,
        salt: str = "",
        adapter: str = "",
        scores_prompt: bool = False,
        client: int = 0,
        images: Iterable[PromptImage] = (),
    ) -> None:
        self.id = id
        self.client = client
        self.adapter = adapter
        self.images = tuple(images)
        self.alone_until = 0  # a length
        self.priority = priority
        self.turn = priority, id  # the lowest starts first, and is preempted last
        self.tokens = array("I", prompt)
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + max_tokens
        self.stop_tokens = frozenset(stop_tokens)
        self.computed = 0  # tokens whose KV a confirmed step has written
        self.planned = 0  # the same, if each step in flight decodes one token
        self.cached_tokens: int | None = None  # found in the prefix cache when first admitted
        self.blocks: list[int] = []  # see CacheManager
        self.allocated = 0  # tokens that those have room for
        self.state: StateSlots | None = None  # see StateManager
        self.parts_at = 0  # how many of its tokens the KV cache had, with or without a snapshot
        self.ended = False
        # Why it last could not start, so that its prompt is not looked up anew at every step.
        self.awaited_block = b""
        self.too_few_blocks = -math.inf
        self._prompt_blocks = len(self.tokens) // BLOCK_TOKENS
        self._prompt_hashes: list[bytes] = []  # which sequences with the same prompt share
        self._later_hashes: list[bytes] = []
        salted = hashlib.blake2b(
            salt.encode(), digest_size=16, key=adapter.encode(), person=b"salt"
        )
        self._salt = salted.digest()
        self._scores_prompt = scores_prompt

    def resume(self, generated: int, tokens_alone: int) -> None:
        """Its last tokens are not the prompt's: another group has generated them."""
        self.prompt_length -= generated
        self.alone_until = len(self.tokens) + tokens_alone

    @property
    def runs_alone(self) -> bool:
        return len(self.tokens) < self.alone_until

    @property
    def is_scoring(self) -> bool:
        """It still needs the logits of its whole prompt, which the prefix cache does not keep."""
        return self._scores_prompt and len(self.tokens) == self.prompt_length

    @property
    def unplanned(self) -> int:
        """Tokens that the next step could compute. One of them may not be sampled yet."""
        if self.planned + 1 >= self.max_length:  # nothing ever reads the last token's KV
            return 0
        known = len(self.tokens) - self.planned
        return known if known > 0 else 1

    @property
    def needs_block(self) -> bool:
        return self.planned >= self.allocated and self.unplanned > 0

    @property
    def hashed_tokens(self) -> int:
        return BLOCK_TOKENS * (len(self._prompt_hashes) + len(self._later_hashes))

    def append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            return "stop"
        return "length" if len(self.tokens) == self.max_length else None

    def share_hashes(self, other: "Sequence") -> None:
        """If both have the same prompt, as a request's `n` answers do, it is hashed only once."""
        mine, theirs = ((one._salt, one.images, one._prompt_blocks) for one in (self, other))
        if mine == theirs and self.tokens.tobytes() == other.tokens.tobytes():
            self._prompt_hashes = other._prompt_hashes

    def block_hash(self, index: int) -> bytes:
        """Stands for all tokens and images up to the end of a full block."""
        first, hashes = 0, self._prompt_hashes
        if index >= self._prompt_blocks:
            first, hashes = self._prompt_blocks, self._later_hashes
        for missing in range(first + len(hashes), index + 1):
            tokens = self.tokens[missing * BLOCK_TOKENS : (missing + 1) * BLOCK_TOKENS]
            parent = self.block_hash(missing - 1) if missing else self._salt
            images = [p.digest for p in self.images if p.first_affected // BLOCK_TOKENS == missing]
            content = b"".join([parent, tokens.tobytes(), *images])
            hashes.append(hashlib.blake2b(content, digest_size=16).digest())
        return hashes[index - first]
