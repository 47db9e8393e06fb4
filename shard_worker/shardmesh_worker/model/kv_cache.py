"""The KV cache of a rank's layers, behind a `KvLayout`'s tables, and their recurrent state."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Generic, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardmesh_models.kv_layout import KvLayout
from shardmesh_models.sharding import LatentHeads, StateHeads
from shardmesh_models.specs.attention import CachedLayer
from shardmesh_worker.backends.interface import (
    Backend,
    Ids,
    LatentAttention,
    PagedAttention,
    RecurrentState,
    Rows,
    SpanColumns,
    StateSpan,
)

if TYPE_CHECKING:  # it needs Triton
    from shardmesh_worker.backends.cuda.attention import PagedStep


class SequenceSpan(NamedTuple):
    """Consecutive tokens of a sequence, and all its block tables."""

    start: int
    length: int
    tables: Sequence[Sequence[int]]
    state_slot: int = 0
    state_saves: Sequence[tuple[int, int]] = ()  # as in StateSpan
    rope: NDArray[np.int32] | None = None  # as in Span
    adapter_slot: int = 0


class KvCache(Generic[Rows]):
    def __init__(
        self,
        backend: Backend[Rows],
        layers: Sequence[CachedLayer],
        layout: KvLayout,
        blocks: int,
        recurrent: Sequence[StateHeads] = (),
        state_slots: int = 1,
    ) -> None:
        self.table_count = len(layout.tables)
        # For each layer: from its queries, keys and values to its result.
        self.attend: dict[int, Callable[..., Rows]] = {}
        # For each layer of latent attention: its cache, and its number in that.
        self.latent: dict[int, tuple[LatentAttention[Rows], int]] = {}
        self.state: RecurrentState[Rows] | None = None
        self._tables: list[tuple[int, PagedAttention[Rows]]] = []
        self._latents: list[LatentAttention[Rows]] = []
        if recurrent:
            self.state = backend.recurrent_state(recurrent[0], len(recurrent), state_slots)
        for heads, by_table in layout.place(layers).items():
            if isinstance(heads, LatentHeads):
                served = by_table[0]  # they have no windows, so one table serves all
                cache = backend.latent_attention(
                    heads, [layers[i].attention for i in served], blocks
                )
                self._latents.append(cache)
                self.latent |= {layer: (cache, row) for row, layer in enumerate(served)}
                continue
            memory = backend.kv_memory(heads, max(map(len, by_table.values())), blocks)
            for table, served in by_table.items():
                paged = backend.paged_attention(
                    heads, [layers[i].attention for i in served], memory
                )
                self._tables.append((table, paged))
                self.attend |= {layer: partial(paged, row) for row, layer in enumerate(served)}

    def begin_step(self, spans: Sequence[SequenceSpan], *, token_by_token: bool = False) -> None:
        """With `token_by_token`, attention takes each token as one that decodes."""
        attended = [one for span in spans for one in _tokens_of(span)] if token_by_token else spans
        starts, lengths, tables, _, _, ropes, _ = zip(*attended, strict=True)

        def in_table(table: int) -> SpanColumns:
            return SpanColumns(starts, lengths, [own[table] for own in tables], ropes)

        for table, paged in self._tables:
            paged.begin_step(in_table(table))
        for latent in self._latents:
            latent.begin_step(in_table(0))
        if self.state:
            self.state.begin_step(
                [StateSpan(s.start, s.length, s.state_slot, s.state_saves) for s in spans]
            )

    def shift(self, by: Tensor) -> None:
        """Move each decoding token so many positions on. Only the cuda back end can."""
        for cache in (*(paged for _, paged in self._tables), *self._latents):
            cast("PagedStep", cache).shift(by)

    def positions(self, tokens: int) -> Ids:
        return self._tables[0][1].positions(tokens)


def _tokens_of(span: SequenceSpan) -> Iterator[SequenceSpan]:
    for token in range(span.length):
        rope = None if span.rope is None else span.rope[:, token : token + 1]
        yield SequenceSpan(span.start + token, 1, span.tables, rope=rope)
