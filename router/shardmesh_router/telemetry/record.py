"""What is kept of a request: its spans, its share of the metrics, and its line in the log.

None of them holds a prompt or an answer, so they leave out an error's detail, which may quote one.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

from opentelemetry.trace import Span

from shardmesh_common.telemetry.tracing import (
    context_of,
    log_fields,
    mark_failed,
    start_child,
    start_span,
)
from shardmesh_router.errors import RequestError
from shardmesh_router.pieces import Piece
from shardmesh_router.request import Params, client_request_id
from shardmesh_router.telemetry import metrics

LOG = logging.getLogger(__name__)
POOLING_OPERATIONS = {"embed": "embeddings", "score": "score"}
_MAX_INTERRUPTION_SPANS = 16
_MAX_REASON_CHARS = 300
_TRACED_PARAMS = (
    *("max_tokens", "temperature", "top_p", "top_k", "seed"),
    *("frequency_penalty", "presence_penalty"),
)


@contextlib.contextmanager
def recording_refusal(operation: str, headers: Mapping[str, str]) -> Iterator[None]:
    """Around the checks that come before the engine, which records all that passes them."""
    arrived = time.monotonic()
    try:
        yield
    except RequestError:
        with Record(operation, "", headers, arrived):
            raise


class Record:
    def __init__(self, operation: str, id: str, headers: Mapping[str, str], arrived: float) -> None:
        self._operation = operation
        self._arrived = arrived
        start = time.time_ns() - int(1e9 * (time.monotonic() - arrived))
        attributes = {"gen_ai.operation.name": self._operation, "gen_ai.provider.name": "shardmesh"}
        if id:
            attributes["gen_ai.response.id"] = id
        if given_id := client_request_id(headers):
            attributes["shardmesh.client_request_id"] = given_id
        self._span = start_span(self._operation, headers, attributes, start)
        self._stage = start_child("validate", self._span, start=start)
        ids = {"request_id": id, "client_request_id": given_id}
        self._ids = {name: one for name, one in ids.items() if one} | log_fields(self._span)
        self._model = self._fingerprint = ""
        self._metrics: metrics.ModelMetrics
        self._prompt_tokens = self._output_tokens = self._interruptions = 0
        self._first_token_seconds: float | None = None
        self._last_token_at: dict[int, float] = {}  # by answer, as are the next two
        self._interrupted: dict[int, Span | None] = {}
        self._finish_reasons: dict[int, str] = {}
        self._is_complete = False

    def name_model(self, model: str, name: str) -> None:
        """`name` may be an adapter's. Clients can make any number of those, so no metric has it."""
        self._model, self._metrics = model, metrics.of_model(model)
        self._span.update_name(f"{self._operation} {name}")
        self._span.set_attributes({"gen_ai.request.model": name, "gen_ai.response.model": name})

    def tokenizing(self, params: Params | None = None) -> None:
        self._enter("tokenize")
        if params and self._span.is_recording():
            given = {name: getattr(params, name) for name in _TRACED_PARAMS}
            given["choice.count"] = params.n if params.n > 1 else None
            for name, value in given.items():
                if value is not None:
                    self._span.set_attribute(f"gen_ai.request.{name}", value)

    def streaming(self, prompt_tokens: int, fingerprint: str) -> dict[str, str]:
        """Returns the context under which cells go on."""
        self._prompt_tokens, self._fingerprint = prompt_tokens, fingerprint
        self._enter("stream")
        return context_of(self._stage)

    def token_arrived(self, answer: int) -> None:
        """Timed on arrival, so that a slow reader does not look like a slow mesh."""
        now, last = time.monotonic(), self._last_token_at.get(answer)
        self._last_token_at[answer] = now
        if last is not None:
            self._metrics.between_tokens.observe(now - last)
        else:
            self._metrics.first_token.observe(now - self._arrived)
            if self._first_token_seconds is None:
                self._first_token_seconds = now - self._arrived
                self._metrics.prompt_tokens.inc(self._prompt_tokens)
        if answer in self._interrupted:
            self._metrics.recoveries.inc()
            if span := self._interrupted.pop(answer):
                span.end()

    def interrupted(self, answer: int, reason: str) -> None:
        if answer in self._interrupted:
            return
        if not self._interrupted:  # one line for all its answers
            LOG.warning("A request was interrupted. %s", reason, extra={"fields": self._ids})
        self._interruptions += 1
        self._interrupted[answer] = None
        if self._interruptions <= _MAX_INTERRUPTION_SPANS:
            attributes = {"shardmesh.reason": reason}
            self._interrupted[answer] = start_child("interruption", self._stage, attributes)

    def sent(self, piece: Piece) -> None:
        self._output_tokens += len(piece.token_ids)
        self._metrics.output_tokens.inc(len(piece.token_ids))
        if piece.finish_reason:
            self._finish_reasons[piece.index] = piece.finish_reason
        if piece.usage:
            last = max(self._last_token_at.values(), default=self._arrived) - self._arrived
            piece.token_seconds = self._first_token_seconds or 0, last
            self.complete(piece.usage.cached_tokens)

    def complete(self, cached_tokens: int) -> None:
        self._is_complete = True
        self._metrics.duration.observe(time.monotonic() - self._arrived)
        self._span.set_attribute("gen_ai.usage.cache_read.input_tokens", cached_tokens)

    def __enter__(self) -> "Record":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._is_complete:
            outcome = "ok"
        elif isinstance(error, GeneratorExit | asyncio.CancelledError):
            outcome = "cancelled"
        else:
            kind = error.grpc_status.name if isinstance(error, RequestError) else "INTERNAL"
            outcome = kind.lower()
            mark_failed(self._stage, kind)
            mark_failed(self._span, kind)
        metrics.REQUESTS.labels(self._model, outcome).inc()
        if self._span.is_recording():
            self._end_spans(outcome)
        if LOG.isEnabledFor(logging.INFO):
            LOG.info("A request ended: %s", outcome, extra={"fields": self._summary(error)})

    def _enter(self, stage: str) -> None:
        self._stage.end()
        self._stage = start_child(stage, self._span)

    def _end_spans(self, outcome: str) -> None:
        attributes: dict[str, Any] = {"shardmesh.outcome": outcome}
        if self._first_token_seconds is not None:
            attributes |= {
                "shardmesh.fingerprint": self._fingerprint,
                "gen_ai.usage.input_tokens": self._prompt_tokens,
                "gen_ai.usage.output_tokens": self._output_tokens,
                "gen_ai.response.time_to_first_chunk": self._first_token_seconds,
            }
        if reasons := [reason for _, reason in sorted(self._finish_reasons.items())]:
            attributes["gen_ai.response.finish_reasons"] = reasons
        self._span.set_attributes(attributes)
        for span in (*filter(None, self._interrupted.values()), self._stage, self._span):
            span.end()

    def _summary(self, error: BaseException | None) -> dict[str, object]:
        fields: dict[str, object] = {**self._ids, "operation": self._operation}
        if self._first_token_seconds is not None:
            fields |= {
                "fingerprint": self._fingerprint,
                "prompt_tokens": self._prompt_tokens,
                "output_tokens": self._output_tokens,
                "first_token_seconds": round(self._first_token_seconds, 3),
            }
        if isinstance(error, RequestError):
            fields |= {"field": error.field} if error.field else {}
            fields["reason"] = error.reason.rstrip(":")[:_MAX_REASON_CHARS]
        return fields | {"seconds": round(time.monotonic() - self._arrived, 3)}
