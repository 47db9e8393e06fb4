"""Turns the scheduler's tokens into pieces of an answer."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate
from shardmesh_protos.v1.inference_pb2 import FINISH_REASON_STOP
from shardmesh_protos.v1.tokens_pb2 import ImageInput, SampledToken
from shardmesh_router.pieces import FinishReason, Piece, Usage
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.parsing.markup_parser import MarkupParser
from shardmesh_router.processing.detokenizer import Detokenizer
from shardmesh_router.processing.logprobs import Logprobs
from shardmesh_router.processing.vocabulary import Vocabulary
from shardmesh_router.request import Params


class EncodedPrompt(NamedTuple):
    token_ids: Sequence[int]
    echo: str = ""
    markup: Markup = Markup()
    images: Sequence[ImageInput] = ()


class Answer:
    def __init__(
        self, index: int, prompt: EncodedPrompt, params: Params, vocabulary: Vocabulary
    ) -> None:
        self.usage: Usage | None = None  # once it has ended
        self._index = index
        self._prompt = prompt
        self._params = params
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(params.stop, keep_stop=params.include_stop_str_in_output)
        self._parser = MarkupParser(prompt.markup)
        self._delimiters = {*vocabulary.added_within(prompt.markup.texts).values()}
        self._reasoning_tokens = 0
        self._tokens = 0
        self._cached_tokens = 0

    def add_update(self, piece: Piece, update: RequestUpdate) -> None:
        if not self._tokens:  # an answer that moves later finds its own tokens in a cache
            self._cached_tokens = update.cached_tokens
            self._open(piece, update.prompt_scores)
        if self._params.max_tokens == 0:  # a step cannot end without a token, so one is dropped
            self._finish(piece, "length")
            return
        if self._params.logprobs is not None:
            offset = len(self._prompt.echo) + self._detokenizer.length
            piece.logprobs = piece.logprobs or Logprobs(self._vocabulary.bytes_of)
            piece.logprobs.append(update.token, offset)
        self.add_token(piece, update.token.token_id, update.finish_reason)

    def add_token(self, piece: Piece, token_id: int, finish: int = 0) -> None:
        params, detokenizer = self._params, self._detokenizer
        self._tokens += 1
        piece.token_ids.append(token_id)
        is_end = finish == FINISH_REASON_STOP
        is_asked_end = is_end and token_id in params.stop_token_ids
        is_hidden = (is_end and not (is_asked_end and params.include_stop_str_in_output)) or (
            token_id in self._vocabulary.special_ids
            and params.skip_special_tokens
            and token_id not in self._delimiters
        )
        text = detokenizer.push(
            b"" if is_hidden or not params.detokenize else self._vocabulary.bytes_of(token_id),
            last=bool(finish),
            may_stop=self._tokens >= params.min_tokens,
        )
        reasoned = len(piece.reasoning)
        self._parser.read(text, piece, last=bool(finish or detokenizer.stopped))
        if len(piece.reasoning) > reasoned:
            self._reasoning_tokens = self._tokens

        if is_end or detokenizer.stopped or self._parser.is_done:
            self._finish(piece, "tool_calls" if self._parser.has_calls else "stop")
            piece.stop_reason = detokenizer.stopped or (token_id if is_asked_end else None)
        elif finish:
            self._finish(piece, "length")

    def add_counts(self, piece: Piece) -> None:
        piece.progress = Usage(len(self._prompt.token_ids), self._tokens, self._cached_tokens)
        piece.reasoning_tokens = self._reasoning_tokens

    def _finish(self, piece: Piece, reason: FinishReason) -> None:
        piece.finish_reason = reason
        shares_prompt = self._index % self._params.n > 0  # which then counts only once
        read = (0, 0) if shares_prompt else (len(self._prompt.token_ids), self._cached_tokens)
        self.usage = Usage(read[0], self._tokens, read[1])

    def _open(self, piece: Piece, scores: Iterable[SampledToken]) -> None:
        token_ids, echo = self._prompt.token_ids, self._prompt.echo
        piece.text = echo
        if self._params.return_token_ids:
            piece.prompt_token_ids = token_ids
        if self._params.prompt_logprobs is None:
            return
        text, starts = Detokenizer(()), []
        for token_id in token_ids:
            starts.append(text.length)
            text.push(self._vocabulary.bytes_of(token_id))
        # Tokens that the tokenizer put in front, and the space it put there, are not in the echo.
        added = text.length - len(echo)
        unscored = SampledToken(token_id=token_ids[0])  # nothing predicts the first
        piece.prompt_logprobs = Logprobs(self._vocabulary.bytes_of)
        for token, start in zip(itertools.chain([unscored], scores), starts, strict=True):
            piece.prompt_logprobs.append(token, max(0, start - added))
