"""The grammars on a group's sampling rank. A request is planned once its own is compiled."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from shardmesh_protos.v1.membership_pb2 import GrammarOrder
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary
from shardmesh_scheduler.membership.members import Rank
from shardmesh_scheduler.serving.request import Request

MAX_GRAMMARS = 512
_KEPT_UNUSED = 32


@dataclass
class _Grammar:
    id: int
    is_compiled: bool = False
    waiting: list[Request] = field(default_factory=list)


class Grammars:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._ids = itertools.count(1)
        self._by_text: dict[str, _Grammar] = {}  # least recently asked for first
        self._unsent: GrammarVocabulary | None = None

    def load(self, vocabulary: GrammarVocabulary, *, later: bool = False) -> None:
        """It halts the rank for up to a second, which a recovery should not wait for."""
        self._unsent = vocabulary
        if not later:
            self.send_vocabulary()

    def send_vocabulary(self) -> None:
        if self._unsent:
            self._rank.tell(vocabulary=self._unsent)
            self._unsent = None

    def order(self, request: Request, running: Collection[Request]) -> bool:
        """Have the request's grammar compiled, unless the rank holds too many already."""
        if request.grammar not in self._by_text:
            in_use = {one.grammar for one in running}
            unused = [t for t, one in self._by_text.items() if one.is_compiled and t not in in_use]
            if len(self._by_text) - len(unused) >= MAX_GRAMMARS and not request.is_resumed:
                return False
            self.send_vocabulary()
            order = GrammarOrder(id=next(self._ids), text=request.grammar)
            order.dropped_ids.extend(self._by_text.pop(t).id for t in unused[:-_KEPT_UNUSED])
            self._rank.tell(grammar=order)
            self._by_text[request.grammar] = _Grammar(order.id)
        grammar = self._by_text[request.grammar] = self._by_text.pop(request.grammar)
        if grammar.is_compiled:
            request.grammar_id = grammar.id
        else:
            grammar.waiting.append(request)
        return True

    def confirm(self, grammar_id: int) -> list[Request]:
        """Return the requests that were waiting for it."""
        grammar = next(one for one in self._by_text.values() if one.id == grammar_id)
        grammar.is_compiled, waiting, grammar.waiting = True, grammar.waiting, []
        for request in waiting:
            request.grammar_id = grammar_id
        return waiting
