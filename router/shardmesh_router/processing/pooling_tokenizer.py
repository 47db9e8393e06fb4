"""Tokenizes texts and pairs of texts as sentence-transformers does."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardmesh_common.errors import OperatorError
from shardmesh_protos.v1.dispatch_pb2 import ModelCard
from shardmesh_router.errors import Invalid

_FIRST_CHARACTERS = 8  # of a text, for each token that it may have


class _Part(NamedTuple):
    """Of a tokenized input: special tokens, or the place of one of its texts."""

    text: int | None
    token_ids: list[int]
    offset: int  # what the token type adds to each id


class PoolingTokenizer:
    """It cuts ids itself, since truncation is a state of the tokenizer, which threads share."""

    def __init__(self, tokenizer: Any, card: ModelCard) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise OperatorError(f"{card.name} needs a tokenizer.json. Name one with --tokenizer.")
        self._tokenizer, self._card = tokenizer, card
        own = tokenizer.backend_tokenizer
        self._backend = own.from_str(own.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        is_typed = card.pooling.has_token_types and "token_type_ids" in tokenizer.model_input_names
        offset = card.vocab_size * is_typed
        self._forms = {count: self._form(["a"] * count, offset) for count in (1, 2)}

    @property
    def has_template(self) -> bool:
        return self._card.pooling.HasField("template_variables")

    def tokens(self, texts: Sequence[str], limit: int) -> list[list[int]]:
        """Without special tokens. A text with far more than `limit` is read only in part."""
        is_lower = self._card.pooling.lowers_case
        starts = [self._start(text, limit) for text in texts]
        return self._encode([text.lower() for text in starts] if is_lower else starts)

    def special_count(self, texts: int) -> int:
        return sum(len(part.token_ids) for part in self._forms[texts])

    def joined(self, texts: Sequence[list[int]], *, adds_special_tokens: bool) -> list[int]:
        ids: list[int] = []
        for text, special, offset in self._forms[len(texts)]:
            own = special * adds_special_tokens if text is None else texts[text]
            ids += [token + offset for token in own] if offset else own
        return ids

    def prompt_length(self, prompt: str, *, adds_special_tokens: bool) -> int:
        before = itertools.takewhile(lambda part: part.text is None, self._forms[1])
        special = sum(len(part.token_ids) for part in before) * adds_special_tokens
        return special + len(self.tokens([prompt], len(prompt))[0])

    def rendered(self, texts: Sequence[str], prompt: str, field: str) -> str:
        roles = ("user",) if len(texts) == 1 else ("query", "document")
        turns = [{"role": "system", "content": prompt}] * bool(prompt)
        turns += [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        variables = json.loads(self._card.pooling.template_variables)
        variables |= {"tokenize": False, "chat_template": self._card.chat_template or None}
        try:
            return str(self._tokenizer.apply_chat_template(turns, **variables))
        except Exception as error:  # a template is a program, and may raise anything
            raise Invalid("The chat template refused it:", field, str(error)[:500]) from None

    def first_tokens(self, text: str, count: int) -> str:
        """The start of the text that has so many tokens."""
        encoding = self._backend.encode(self._start(text, count), add_special_tokens=False)
        return text if count >= len(encoding) else text[: encoding.offsets[count][0]]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _start(self, text: str, limit: int) -> str:
        size = _FIRST_CHARACTERS * max(limit, 256)
        while size < len(text) and len(self._encode([text[:size]])[0]) <= 2 * limit:
            size *= 2
        return text[:size]

    def _form(self, texts: list[str], offset: int) -> list[_Part]:
        example = self._backend.encode(*texts)
        tokens = zip(example.sequence_ids, example.type_ids, example.ids, strict=True)
        return [
            _Part(text, [one[2] for one in run] if text is None else [], kind * offset)
            for (text, kind), run in itertools.groupby(tokens, lambda one: one[:2])
        ]
