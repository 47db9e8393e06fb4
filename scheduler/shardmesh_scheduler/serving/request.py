"""A request from its submission to its end."""

import itertools
import time
from collections.abc import Callable

from shardmesh_common.finish_reasons import FINISH_REASONS
from shardmesh_models.checkpoints.adapters import Adapter
from shardmesh_protos.v1.dispatch_pb2 import Interruption, RequestUpdate, Submission
from shardmesh_protos.v1.membership_pb2 import Admission, StateSlots
from shardmesh_protos.v1.tokens_pb2 import ImageInput, PromptScores, SampledToken, Sampling
from shardmesh_scheduler.core.sequence import Finish, PromptImage, Sequence
from shardmesh_scheduler.telemetry import metrics
from shardmesh_scheduler.telemetry.rank_timings import RankTimings
from shardmesh_scheduler.telemetry.request_trace import RequestTrace

_sequence_ids = itertools.count()


class Request:
    def __init__(
        self,
        submission: Submission,
        reply: Callable[[int, RequestUpdate | int], None],
        adapter: Adapter | None = None,
    ) -> None:
        """`reply` takes the submission's id, and an update or a plain token."""
        self.sequence = Sequence(
            next(_sequence_ids),
            submission.token_ids,
            submission.max_tokens,
            submission.sampling.stop_token_ids,
            priority=submission.priority,
            salt=submission.cache_salt,
            adapter=submission.adapter,
            scores_prompt=submission.sampling.HasField("prompt_logprobs"),
            client=submission.client,
            images=map(_prompt_image, submission.images),
        )
        self.sequence.resume(submission.generated, submission.tokens_alone)
        self.is_resumed = submission.is_resumed
        self.grammar = submission.grammar
        self.grammar_id = 0  # on its group's sampling rank, once it is compiled there
        self.adapter = adapter
        self.adapter_slot = 0  # likewise, once its ranks have the adapter
        self._prompt_scores = PromptScores()
        self._id = submission.request_id
        self._sampling = Sampling()
        self._sampling.CopyFrom(submission.sampling)  # a view would keep the whole batch alive
        self._images = Admission(images=submission.images).images  # likewise a copy
        self._reply = reply
        self.trace = RequestTrace(submission)
        self._submitted_tokens = len(submission.token_ids)
        self._queued_at: float | None = time.monotonic()
        self._is_decoding = False

    @property
    def has_started(self) -> bool:
        return self._queued_at is None

    def confirm_waiting(self) -> None:
        """Tell its router that it was not refused, unless a token has said so."""
        if len(self.sequence.tokens) == self._submitted_tokens:
            self._send(RequestUpdate(is_queued=True))

    def admit(self, timings: RankTimings) -> Admission:
        if self._queued_at is not None:
            metrics.QUEUE_SECONDS.observe(time.monotonic() - self._queued_at)
            metrics.PREFIX_QUERIED.inc(self._submitted_tokens)
            metrics.PREFIX_HITS.inc(self.sequence.cached_tokens or 0)
        self._queued_at, self._is_decoding = None, False
        self.trace.admitted(timings)
        return Admission(
            sequence_id=self.sequence.id,
            token_ids=self.sequence.tokens,
            prompt_length=self.sequence.prompt_length,
            sampling=self._sampling,
            grammar_id=self.grammar_id,
            adapter_slot=self.adapter_slot,
            images=self._images,
            max_length=self.sequence.max_length,
            cached_tokens=self.sequence.computed,
            state=StateSlots(**state._asdict()) if (state := self.sequence.state) else None,
        )

    def add_scores(self, scores: PromptScores) -> None:
        del self._prompt_scores.tokens[scores.start - 1 :]  # a preempted prompt starts over
        self._prompt_scores.tokens.extend(scores.tokens)

    def deliver(self, token_id: int, details: SampledToken | None, finish: Finish | None) -> None:
        if self._is_decoding and not finish and not details:
            self._reply(self._id, token_id)
            return
        token = details or SampledToken(token_id=token_id)
        update = RequestUpdate(token=token, finish_reason=FINISH_REASONS[finish])
        if self._sampling.HasField("prompt_logprobs"):
            update.prompt_scores.extend(self._prompt_scores.tokens)
            self._sampling.ClearField("prompt_logprobs")
            self._prompt_scores = PromptScores()
        self._send(update)
        if finish:
            self.close()
        elif not self._is_decoding:
            self._is_decoding = True
            self.trace.decoding()

    def refuse(self, reason: str) -> None:
        self._send(RequestUpdate(overloaded=f"{reason} Try again later."))
        self.close(("overloaded", reason))

    def hand_back(self, interruption: Interruption) -> None:
        self._send(RequestUpdate(interruption=interruption))
        self.close(None if interruption.is_planned else ("interrupted", interruption.reason))

    def close(self, failure: tuple[str, str] | None = None) -> None:
        generated = len(self.sequence.tokens) - self._submitted_tokens
        self.trace.end(self.sequence.cached_tokens or 0, generated, failure)

    def _send(self, update: RequestUpdate) -> None:
        update.request_id, update.cached_tokens = self._id, self.sequence.cached_tokens or 0
        self._reply(self._id, update)


def _prompt_image(image: ImageInput) -> PromptImage:
    first = 0 if image.is_attended else image.starts[0]
    return PromptImage(image.digest, len(image.data), first, image.is_attended)
