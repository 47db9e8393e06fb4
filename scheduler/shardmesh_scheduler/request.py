"""A request from its submission to its end."""

import itertools
from collections.abc import Callable
from typing import Any

from opentelemetry.trace import StatusCode

from shardmesh_common.finish_reasons import FINISH_REASONS
from shardmesh_common.tracing import context_of, start_span
from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate, Submission
from shardmesh_protos.v1.membership_pb2 import Admission
from shardmesh_protos.v1.tokens_pb2 import SampledToken, Sampling
from shardmesh_scheduler.core.sequence import Finish, Sequence

_sequence_ids = itertools.count()


class Request:
    def __init__(self, submission: Submission, reply: Callable[[RequestUpdate], None]) -> None:
        self.sequence = Sequence(
            next(_sequence_ids),
            submission.token_ids,
            submission.max_tokens,
            submission.stop_token_ids,
        )
        self._id = submission.request_id
        self._sampling = Sampling()
        self._sampling.CopyFrom(submission.sampling)  # a view would keep the whole batch alive
        self._reply = reply
        self._span = start_span("schedule", submission.trace_context)

    def admission(self) -> Admission:
        self._span.add_event("admitted")
        return Admission(
            sequence_id=self.sequence.id,
            token_ids=self.sequence.tokens,
            prompt_length=self.sequence.prompt_length,
            sampling=self._sampling,
            trace_context=context_of(self._span),
        )

    def deliver(self, token: SampledToken, finish: Finish | None) -> None:
        self._update(token=token, finish_reason=FINISH_REASONS[finish])
        if finish:
            self.close()

    def fail(self, reason: str, *, overloaded: bool = False) -> None:
        self._update(**{"overloaded" if overloaded else "unavailable": reason})
        self._span.set_status(StatusCode.ERROR, reason)
        self.close()

    def close(self) -> None:
        self._span.set_attribute("shardmesh.cached_tokens", self.sequence.cached_tokens or 0)
        self._span.end()

    def _update(self, **fields: Any) -> None:
        cached = self.sequence.cached_tokens or 0
        self._reply(RequestUpdate(request_id=self._id, cached_tokens=cached, **fields))
