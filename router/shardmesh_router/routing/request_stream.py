"""Submits a request's answers to cells, and resubmits an interrupted one from its token ids."""

import asyncio
import contextlib
import functools
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from shardmesh_common.tasks import Mailbox
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry, Interruption, Submission
from shardmesh_protos.v1.inference_pb2 import FINISH_REASON_LENGTH
from shardmesh_router.errors import Overloaded, RequestError, Superseded
from shardmesh_router.routing.catalog import RESTART_SECONDS
from shardmesh_router.routing.cells import Cells
from shardmesh_router.routing.crash_blame import CrashHistory
from shardmesh_router.routing.scheduler_link import SchedulerLink, Update, Version
from shardmesh_router.telemetry.record import Record

# Tokens that may wait for a reader, beside a few for each answer, before its answers are paused.
_UNREAD_TOKENS = 512
# A slow reader's answer is submitted again and again, and its trace must not grow with its length.
_TRACED_RESUMPTIONS = 4


@dataclass(frozen=True)
class RoutingPolicy:
    """Where a request's answers may be computed, and how long they wait for that."""

    version: Version
    least_length: int  # the shortest context that could hold the request
    recovery_timeout: float  # seconds to wait for a cell between two tokens
    start_timeout: float  # and at the start
    adapter: AdapterEntry = field(default_factory=AdapterEntry)


class _AnswerState:
    def __init__(self, submission: Submission) -> None:
        self.first = submission
        self.tokens = array("I")
        self.cancel: Callable[[], None] | None = None  # set while a cell has it
        self.link: SchedulerLink | None = None  # likewise
        self.was_given_back = False
        self.was_accepted = False
        self.was_interrupted = False  # since its last token
        self.resumptions = 0
        self.is_cut_short = False  # its cell has room for only some of its tokens
        self.crash_history = CrashHistory()

    @property
    def length(self) -> int:
        return len(self.first.token_ids) + len(self.tokens)

    def submission(self, room: int | None = None) -> Submission:
        """`room` is the most tokens that it may reach, if that is less than it has asked for."""
        self.is_cut_short = room is not None
        if not self.was_accepted and room is None:
            return self.first
        rest = Submission()
        rest.CopyFrom(self.first)
        rest.token_ids.extend(self.tokens)
        rest.max_tokens -= len(self.tokens)
        if room is not None:
            rest.max_tokens = min(rest.max_tokens, room - self.length)
        rest.generated, rest.is_resumed = len(self.tokens), True
        self.resumptions += not self.was_interrupted
        rest.was_interrupted = self.was_interrupted
        rest.is_untraced |= self.resumptions > _TRACED_RESUMPTIONS and not self.was_interrupted
        rest.tokens_alone = self.crash_history.tokens_alone(len(self.tokens))
        if self.tokens:
            rest.sampling.ClearField("prompt_logprobs")
        return rest


class RequestStream:
    def __init__(
        self,
        cells: Cells,
        policy: RoutingPolicy,
        submissions: list[Submission],
        record: Record,
        on_queued: Callable[[], None],
    ) -> None:
        """`on_queued` is called if a cell has accepted the request and keeps it waiting."""
        self.open_answers = set(range(len(submissions)))  # of which the reader wants more
        self._cells = cells
        self._policy = policy
        self._on_queued = on_queued
        self._has_tokens = False
        self._record = record
        self._answers = dict(enumerate(map(_AnswerState, submissions)))  # those with tokens to come
        self._unsubmitted = set(self._answers)
        self._updates: Mailbox[tuple[int, Update] | RequestError] = Mailbox()
        self._seconds_left = policy.start_timeout
        self._unread, self._most_unread = 0, _UNREAD_TOKENS + 16 * len(submissions)
        self._waiting: asyncio.Task[None] | None = None
        self._submit()

    @property
    def awaiting_cell(self) -> int:
        return len(self._unsubmitted) if self._waiting else 0

    async def take(self) -> list[tuple[int, Update]]:
        """All tokens that have come, each with its answer's index. An error waits its turn."""
        if self._unread > self._most_unread:
            self._unread = 0
            self._submit()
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
        self._cancel(index)
        self._answers.pop(index, None)
        self._unsubmitted.discard(index)

    def leave(self, link: SchedulerLink) -> bool:
        """Move what can be moved off a draining cell. Returns whether the rest still needs it."""
        version, is_needed = self._policy.version, False
        if link.version != version:
            return False
        for index, answer in list(self._answers.items()):
            if answer.link is not link and (answer.link or not answer.was_accepted):
                continue
            if self._cells.fitting(version, answer.first):
                self._cancel(index)
            elif self._starts_over():
                return False
            else:
                is_needed = True
        self._submit()
        return is_needed

    def fail(self, error: RequestError) -> None:
        self.close()
        self._updates.put(error)

    def close(self) -> None:
        for index in self._answers:
            self._cancel(index)
        self._answers.clear()
        self._unsubmitted.clear()
        if self._waiting:
            self._waiting.cancel()

    def _cancel(self, index: int) -> None:
        if (answer := self._answers.get(index)) and answer.cancel:
            answer.cancel()
            answer.cancel = answer.link = None
            self._unsubmitted.add(index)

    def _submit(self) -> None:
        if not self._try_submit() and not self._waiting:
            self._waiting = asyncio.create_task(self._await_cell())

    def _try_submit(self) -> bool:
        """Whether no answer is left that waits for a cell."""
        if self._unread > self._most_unread:  # they wait for their reader
            return True
        for index in sorted(self._unsubmitted):
            answer = self._answers[index]
            links = self._cells.fitting(self._policy.version, answer.first)
            if not links and self._starts_over():
                return True
            if not links and answer.was_accepted:
                links = self._cells.fitting(self._policy.version, answer.first, draining=True)
            # A group that has shrunk may hold less than the answer might need, and it rarely does.
            if is_short := not links:
                length = answer.length + 1
                links = self._cells.fitting(self._policy.version, answer.first, length=length)
            if not links:
                return False
            by_prefix, answer.was_given_back = not answer.was_given_back, False
            link = answer.link = self._cells.choose(links, answer.first, by_prefix=by_prefix)
            answer.cancel = link.submit(
                answer.submission(link.readiness.max_model_len if is_short else None),
                functools.partial(self._on_update, index),
            )
            self._unsubmitted.remove(index)
        return True

    def _starts_over(self) -> bool:
        """Until its first token, a request may be prepared anew for another version."""
        name, length = self._policy.version.name, self._policy.least_length
        adapter = self._policy.adapter.name
        if self._has_tokens or not self._cells.catalog.can_start(name, length, adapter):
            return False
        # A suspect stays while its version is there, or it could bring down each version in turn.
        is_suspect = any(answer.crash_history.count for answer in self._answers.values())
        if is_suspect and any(link.version == self._policy.version for link in self._cells.links):
            return False
        self.fail(Superseded("The served version of this model keeps changing. Try again."))
        return True

    async def _await_cell(self) -> None:
        deadline = time.monotonic() + self._seconds_left
        while (seconds := max(deadline, self._deadline_by_progress()) - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._cells.changed.until(self._try_submit)
                self._waiting = None
                self._seconds_left = max(deadline, self._deadline_by_progress()) - time.monotonic()
                return
        self._waiting = None
        if not self._try_submit():
            self.fail(self._cells.catalog.unavailable(self._policy.version, self._policy.adapter))

    def _deadline_by_progress(self) -> float:
        """However long a model takes to load, a request waits for as long as that advances."""
        seconds = self._policy.recovery_timeout
        if not any(answer.was_accepted for answer in self._answers.values()):
            seconds = min(seconds, RESTART_SECONDS)
        return self._cells.catalog.progress_at(self._policy.version.name) + seconds

    def _on_update(self, index: int, update: Update) -> None:
        answer = self._answers[index]
        if isinstance(update, int):
            answer.tokens.append(update)
        elif update.overloaded:
            self.fail(Overloaded(update.overloaded))
            return
        elif not update.HasField("token"):
            if not answer.was_accepted:
                self._seconds_left = self._policy.recovery_timeout
            answer.was_accepted = True
            if update.is_queued:
                self._on_queued()
            else:
                self._interrupt(index, update.interruption)
            return
        else:
            answer.tokens.append(update.token.token_id)
            is_unfinished = answer.is_cut_short and len(answer.tokens) < answer.first.max_tokens
            if is_unfinished and update.finish_reason == FINISH_REASON_LENGTH:
                update.ClearField("finish_reason")
                self._cancel(index)
                asyncio.get_running_loop().call_soon(self._submit)
            elif update.finish_reason:
                del self._answers[index]
        self._seconds_left = self._policy.recovery_timeout
        answer.was_accepted, answer.was_interrupted = True, False
        self._record.token_arrived(index)
        if answer.crash_history.count:
            answer.crash_history.advance(len(answer.tokens))
        self._has_tokens = True
        self._updates.put((index, update))
        self._unread += 1
        if self._unread > self._most_unread:
            for other in self._answers:
                self._answers[other].was_accepted = True
                self._cancel(other)

    def _interrupt(self, index: int, interruption: Interruption) -> None:
        answer = self._answers[index]
        self._cancel(index)
        if interruption.is_planned:
            answer.was_given_back = True
        else:
            answer.was_interrupted = True
            self._record.interrupted(index, interruption.reason)
        if interruption.is_suspect and (
            error := answer.crash_history.note(interruption, len(answer.tokens))
        ):
            self.fail(error)
        else:
            self._submit()
