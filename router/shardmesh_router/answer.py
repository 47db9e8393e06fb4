"""Turns the scheduler's tokens into pieces of an answer."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate
from shardmesh_protos.v1.inference_pb2 import FINISH_REASON_STOP
from shardmesh_protos.v1.tokens_pb2 import SampledToken
from shardmesh_router.detokenizer import Detokenizer
from shardmesh_router.errors import Overloaded, Unavailable
from shardmesh_router.request import Params
from shardmesh_router.vocabulary import Vocabulary


class Logprob(NamedTuple):
    token_id: int
    raw: bytes
    logprob: float

    @property
    def token(self) -> str:
        return self.raw.decode(errors="replace")


class TokenLogprobs(NamedTuple):
    chosen: Logprob
    top: list[Logprob]
    text_offset: int  # characters of the answer before this token


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass
class Piece:
    """What is new since the last piece. A whole answer is its pieces joined."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    usage: Usage | None = None  # set with finish_reason

    @staticmethod
    def join(pieces: "list[Piece]") -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            [token_id for piece in pieces for token_id in piece.token_ids],
            [logprobs for piece in pieces for logprobs in piece.logprobs],
            pieces[-1].finish_reason,
            pieces[-1].usage,
        )


class Answer:
    def __init__(self, vocabulary: Vocabulary, params: Params, prompt_tokens: int) -> None:
        self._vocabulary = vocabulary
        self._params = params
        self._detokenizer = Detokenizer(params.stop)
        self._prompt_tokens = prompt_tokens
        self._tokens = 0

    def piece_for(self, update: RequestUpdate) -> Piece:
        if not update.HasField("token"):
            raise (
                Overloaded(update.overloaded)
                if update.overloaded
                else Unavailable(update.unavailable)
            )
        token = update.token
        is_end_of_text = update.finish_reason == FINISH_REASON_STOP
        is_hidden = is_end_of_text or (
            self._params.skip_special_tokens and token.token_id in self._vocabulary.special_ids
        )
        piece = Piece(token_ids=[token.token_id])
        if self._params.logprobs is not None:
            piece.logprobs.append(self._logprobs(token))
        raw = b"" if is_hidden else self._vocabulary.bytes_of(token.token_id)
        piece.text = self._detokenizer.push(raw, last=bool(update.finish_reason))
        self._tokens += 1
        if self._detokenizer.stopped or update.finish_reason:
            piece.finish_reason = (
                "stop" if self._detokenizer.stopped or is_end_of_text else "length"
            )
            piece.usage = Usage(self._prompt_tokens, self._tokens, update.cached_tokens)
        return piece

    def _logprobs(self, token: SampledToken) -> TokenLogprobs:
        def entry(token_id: int, logprob: float) -> Logprob:
            return Logprob(token_id, self._vocabulary.bytes_of(token_id), logprob)

        top = list(map(entry, token.top_token_ids, token.top_logprobs))
        return TokenLogprobs(entry(token.token_id, token.logprob), top, self._detokenizer.length)
