"""Request in, pieces out: what both client protocols call."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping

from opentelemetry.trace import Span, StatusCode

from shardmesh_common.tasks import Mailbox
from shardmesh_common.tracing import context_of, start_span
from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate, Submission
from shardmesh_protos.v1.tokens_pb2 import Sampling
from shardmesh_router.answer import Answer, Piece
from shardmesh_router.errors import Invalid, RequestError, Unavailable, UnknownModel
from shardmesh_router.model import Model
from shardmesh_router.request import DEFAULT_MAX_TOKENS, Chat, Params, Request
from shardmesh_router.scheduler_link import SchedulerLink

# Dividing logits by less than this would overflow, and gives greedy choices anyway.
_LOWEST_TEMPERATURE = 1e-5


class Engine:
    def __init__(self, link: SchedulerLink) -> None:
        self.link = link

    @property
    def max_model_len(self) -> int:
        return self.link.readiness.max_model_len

    def model(self, name: str = "") -> Model:
        model = self.link.model
        if model is None or not self.max_model_len:
            raise Unavailable(self.link.readiness.reason)
        if name and name != model.card.name:
            raise UnknownModel(f"This server has only {model.card.name!r}.", "model")
        return model

    async def tokenize(self, model: Model, prompt: str | Chat, field: str) -> list[int]:
        return await asyncio.to_thread(model.encode, prompt, field, self.max_model_len)

    async def stream(
        self, request: Request, id: str, headers: Mapping[str, str]
    ) -> AsyncGenerator[Piece, None]:
        """A bad request fails before the first piece. Closing the generator frees the work."""
        operation = "chat" if isinstance(request.prompt, Chat) else "text_completion"
        attributes = {"gen_ai.operation.name": operation, "gen_ai.response.id": id}
        span = start_span(operation, headers, attributes)
        try:
            model = self.model(request.model)
            span.update_name(f"{operation} {model.card.name}")
            span.set_attribute("gen_ai.request.model", model.card.name)
            submission = await self._submission(model, request, span)
            answer = Answer(model.vocabulary, request.params, len(submission.token_ids))
            with self.link.submitted(submission) as inbox:
                while not (piece := await _next_piece(answer, inbox)).usage:
                    yield piece
            span.set_attribute("gen_ai.usage.input_tokens", piece.usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", piece.usage.completion_tokens)
            yield piece
        except RequestError as error:
            span.set_status(StatusCode.ERROR)  # no message: a template's may quote the prompt
            span.set_attribute("error.type", error.grpc_status.name)
            raise
        finally:
            span.end()

    async def complete(self, request: Request, id: str, headers: Mapping[str, str]) -> Piece:
        async with contextlib.aclosing(self.stream(request, id, headers)) as pieces:
            return Piece.join([piece async for piece in pieces])

    async def _submission(self, model: Model, request: Request, span: Span) -> Submission:
        prompt, field, params = request.prompt, request.prompt_field, request.params
        if prompt and not isinstance(prompt, list):
            prompt = await self.tokenize(model, prompt, field)
        if not prompt:
            raise Invalid("It is empty. Give at least one token.", field)
        assert isinstance(prompt, list)
        self.model(request.model)  # the scheduler may have gone while this was tokenized
        max_tokens = self._max_tokens(request, len(prompt))
        vocab_size = model.card.vocab_size
        if min(prompt) < 0 or max(prompt) >= vocab_size:
            raise Invalid(f"Token ids must be from 0 to {vocab_size - 1}.", field)
        return Submission(
            token_ids=prompt,
            max_tokens=max_tokens,
            stop_token_ids=[] if params.ignore_eos else model.eos_token_ids,
            sampling=_sampling(params, model),
            trace_context=context_of(span),
        )

    def _max_tokens(self, request: Request, prompt_tokens: int) -> int:
        room = self.max_model_len - prompt_tokens
        if room < 1:
            raise Invalid(
                f"{prompt_tokens} tokens leave no room for an answer in the context of "
                f"{self.max_model_len}. Shorten the input.",
                request.prompt_field,
            )
        asked = request.params.max_tokens
        if asked is None:
            return room if isinstance(request.prompt, Chat) else min(room, DEFAULT_MAX_TOKENS)
        if asked > room:
            raise Invalid(
                f"A prompt of {prompt_tokens} tokens leaves room for {room} more in the context "
                f"of {self.max_model_len}. Ask for fewer, or shorten the prompt.",
                request.max_tokens_field,
            )
        return asked


async def _next_piece(answer: Answer, inbox: Mailbox[RequestUpdate]) -> Piece:
    """All tokens that have arrived, so that a slow reader gets fewer and larger pieces."""
    pieces = []
    for update in await inbox.take_all():
        pieces.append(answer.piece_for(update))
        if pieces[-1].finish_reason:
            break
    return Piece.join(pieces)


def _sampling(params: Params, model: Model) -> Sampling:
    return Sampling(
        temperature=params.temperature if params.temperature >= _LOWEST_TEMPERATURE else 0,
        top_k=params.top_k if 0 < params.top_k < model.card.vocab_size else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty,
        seed=model.seeds.getrandbits(63) if params.seed is None else params.seed,
        logprobs=params.logprobs,
    )
