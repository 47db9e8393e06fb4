"""Request in, pieces out: what both client protocols call."""

import asyncio
from collections.abc import AsyncGenerator, Mapping

from opentelemetry.trace import StatusCode

from shardmesh_common.tracing import context_of, start_span
from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate
from shardmesh_router.answer import Answer
from shardmesh_router.errors import Invalid, Overloaded, RequestError, UnknownModel
from shardmesh_router.job import Job
from shardmesh_router.model import Model
from shardmesh_router.pieces import Piece, Usage, join_by_answer
from shardmesh_router.request import Chat, Request
from shardmesh_router.scheduler_link import SchedulerLink, Ticket


class Engine:
    def __init__(self, link: SchedulerLink) -> None:
        self.link = link

    @property
    def max_model_len(self) -> int:
        return self.link.readiness.max_model_len

    def model(self, name: str = "") -> Model:
        model = self.link.model
        if model is None or not self.max_model_len:
            raise self.link.unavailable()
        if name and name != model.card.name:
            raise UnknownModel(f"This server has only {model.card.name!r}.", "model")
        return model

    async def tokenize(self, name: str, prompt: str | Chat, special: bool | None) -> list[int]:
        field = "prompt" if isinstance(prompt, str) else "messages"
        encode = self.model(name).encode
        return (await asyncio.to_thread(encode, prompt, field, self.max_model_len, special))[0]

    async def detokenize(self, name: str, token_ids: list[int], field: str) -> str:
        model = self.model(name)
        if len(token_ids) > 2 * self.max_model_len:
            raise Invalid(f"They are over twice the context of {self.max_model_len}.", field)
        model.check_ids(token_ids, field)
        return await asyncio.to_thread(model.decode, token_ids)

    async def stream(
        self, request: Request, id: str, headers: Mapping[str, str]
    ) -> AsyncGenerator[Piece, None]:
        """A bad request fails before the first piece. Closing the generator frees the work."""
        operation = "chat" if isinstance(request.prompts[0], Chat) else "text_completion"
        attributes = {"gen_ai.operation.name": operation, "gen_ai.response.id": id}
        span = start_span(operation, headers, attributes)
        try:
            model = self.model(request.model)
            span.update_name(f"{operation} {model.card.name}")
            span.set_attribute("gen_ai.request.model", model.card.name)
            job = Job(model, request, self.max_model_len)
            await job.prepare()
            if self.model(request.model) is not model:  # the scheduler has changed meanwhile
                raise self.link.unavailable("The model has just been replaced. Try again.")
            answers = job.answers()
            with self.link.submitted(job.submissions(context_of(span))) as ticket:
                while True:
                    pieces = await self._next_pieces(answers, ticket, job.grammar_field)
                    if not ticket.open_answers:
                        break
                    for piece in pieces:
                        yield piece
            usages = [answer.usage for answer in answers if answer.usage]
            usage = pieces[-1].usage = Usage(*map(sum, zip(*usages, strict=True)))
            span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
            for piece in pieces:
                yield piece
        except RequestError as error:
            span.set_status(StatusCode.ERROR)  # no message: a template's may quote the prompt
            span.set_attribute("error.type", error.grpc_status.name)
            raise
        finally:
            span.end()

    async def _next_pieces(self, answers: list[Answer], ticket: Ticket, field: str) -> list[Piece]:
        """All tokens that have arrived, so that a slow reader gets fewer and larger pieces."""
        pieces = []
        for index, update in await ticket.inbox.take_all():
            if index not in ticket.open_answers:
                continue
            self._require_token(update, field)
            if update.prompt_scores:  # there can be a million
                pieces.append(await asyncio.to_thread(answers[index].piece_for, update))
            else:
                pieces.append(answers[index].piece_for(update))
            if pieces[-1].finish_reason:
                ticket.end(index)
        return join_by_answer(pieces)

    def _require_token(self, update: RequestUpdate, grammar_field: str) -> None:
        if update.overloaded:
            raise Overloaded(update.overloaded)
        if not update.HasField("token"):
            raise self.link.unavailable(update.unavailable)
        if fault := update.token.grammar_fault:
            raise Invalid(f"Its grammar cannot go on: {fault}. Simplify it.", grammar_field)
