"""A request's answers on their way. Token ids are all it takes to go on with one elsewhere."""

import asyncio
import functools
import time
from array import array
from collections.abc import Callable

from shardmesh_common.tasks import Mailbox
from shardmesh_protos.v1.dispatch_pb2 import Interruption, Submission
from shardmesh_router.cells import Cells
from shardmesh_router.errors import Harmful, Overloaded, RequestError
from shardmesh_router.model import Model
from shardmesh_router.record import Record
from shardmesh_router.scheduler_link import Update

# An answer that is present at this many crashes in a row runs alone, and after as many more fails.
_CRASHES = 2
# Once it is this many tokens further, it has passed whatever those crashes met.
_CLEARING_TOKENS = 4
# Tokens that may wait for a reader, beside a few for each answer, before its answers are paused.
_UNREAD_TOKENS = 512
# A slow reader's answer is submitted again and again, and its trace must not grow with its length.
_TRACED_RESUMPTIONS = 4


class _Flight:
    def __init__(self, submission: Submission) -> None:
        self.first = submission
        self.tokens = array("I")
        self.cancel: Callable[[], None] | None = None  # set while a cell has it
        self.was_accepted = False
        self.was_interrupted = False  # since its last token
        self.resumptions = 0
        self.crashes = 0
        self.cleared_at = 0  # a count of tokens

    def submission(self) -> Submission:
        if not self.was_accepted:
            return self.first
        rest = Submission()
        rest.CopyFrom(self.first)
        rest.token_ids.extend(self.tokens)
        rest.max_tokens -= len(self.tokens)
        rest.generated, rest.is_resumed = len(self.tokens), True
        self.resumptions += not self.was_interrupted
        rest.was_interrupted = self.was_interrupted
        rest.is_untraced = self.resumptions > _TRACED_RESUMPTIONS and not self.was_interrupted
        if self.crashes >= _CRASHES:
            rest.tokens_alone = self.cleared_at - len(self.tokens)
        if self.tokens:
            rest.sampling.ClearField("prompt_logprobs")
        return rest


class Ticket:
    def __init__(
        self,
        cells: Cells,
        model: Model,
        submissions: list[Submission],
        patience: float,
        first_patience: float,
        record: Record | None = None,
    ) -> None:
        """The patiences are seconds to wait for a cell: between two tokens, and at the start."""
        self.open_answers = set(range(len(submissions)))  # of which the reader wants more
        self._cells = cells
        self._model = model
        self._record = record
        self._flights = dict(enumerate(map(_Flight, submissions)))  # those with tokens to come
        self._grounded = set(self._flights)
        self._updates: Mailbox[tuple[int, Update] | RequestError] = Mailbox()
        self._patience = patience
        self._seconds_left = first_patience
        self._unread, self._most_unread = 0, _UNREAD_TOKENS + 16 * len(submissions)
        self._waiting: asyncio.Task[None] | None = None
        self._take_off()

    @property
    def awaiting_cell(self) -> int:
        return len(self._grounded) if self._waiting else 0

    async def take(self) -> list[tuple[int, Update]]:
        """All tokens that have come, each with its answer's index. An error waits its turn."""
        if self._unread > self._most_unread:
            self._unread = 0
            self._take_off()
        items = await self._updates.take_all()
        if self._unread <= self._most_unread:
            self._unread = 0
        tokens = []
        for item in items:
            if not isinstance(item, RequestError):
                tokens.append(item)
            elif not tokens:
                raise item
            else:
                self._updates.put(item)
                break
        return tokens

    def end(self, index: int) -> None:
        self.open_answers.remove(index)
        self._ground(index)
        self._flights.pop(index, None)
        self._grounded.discard(index)

    def fail(self, error: RequestError) -> None:
        self.close()
        self._updates.put(error)

    def close(self) -> None:
        for index in self._flights:
            self._ground(index)
        self._flights.clear()
        self._grounded.clear()
        if self._waiting:
            self._waiting.cancel()

    def _ground(self, index: int) -> None:
        if (flight := self._flights.get(index)) and flight.cancel:
            flight.cancel()
            flight.cancel = None
            self._grounded.add(index)

    def _take_off(self) -> None:
        if not self._place() and not self._waiting:
            self._waiting = asyncio.create_task(self._await_cell())

    def _place(self) -> bool:
        """Whether no answer is left that waits for a cell."""
        if self._unread > self._most_unread:  # they wait for their reader
            return True
        for index in sorted(self._grounded):
            flight = self._flights[index]
            if not (link := self._cells.choose(self._model, flight.first)):
                return False
            flight.cancel = link.submit(flight.submission(), functools.partial(self._hear, index))
            self._grounded.remove(index)
        return True

    async def _await_cell(self) -> None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(self._seconds_left):
                await self._cells.changed.until(self._place)
        except TimeoutError:
            self._waiting = None
            self.fail(self._cells.unavailable(self._model))
        self._waiting = None
        self._seconds_left -= time.monotonic() - started

    def _hear(self, index: int, update: Update) -> None:
        flight = self._flights[index]
        if isinstance(update, int):
            flight.tokens.append(update)
        elif update.overloaded:
            self.fail(Overloaded(update.overloaded))
            return
        elif update.HasField("interruption"):
            self._seconds_left = self._seconds_left if flight.was_accepted else self._patience
            flight.was_accepted = True
            self._interrupt(index, update.interruption)
            return
        else:
            flight.tokens.append(update.token.token_id)
            if update.finish_reason:
                del self._flights[index]
        self._seconds_left = self._patience
        flight.was_accepted, flight.was_interrupted = True, False
        if self._record:
            self._record.token_arrived(index)
        if len(flight.tokens) >= flight.cleared_at:
            flight.crashes = 0
        self._updates.put((index, update))
        self._unread += 1
        if self._unread > self._most_unread:
            for other in self._flights:
                self._flights[other].was_accepted = True
                self._ground(other)

    def _interrupt(self, index: int, interruption: Interruption) -> None:
        flight = self._flights[index]
        self._ground(index)
        flight.was_interrupted = True
        if self._record:
            self._record.interrupted(index, interruption.reason)
        if interruption.is_suspect:
            flight.crashes += 1
            flight.cleared_at = len(flight.tokens) + _CLEARING_TOKENS
        if flight.crashes == 2 * _CRASHES:
            harm = f"This request has brought a group down {_CRASHES} times while it ran alone."
            self.fail(Harmful(f"{harm} Do not repeat it. {interruption.reason}"))
        else:
            self._take_off()
