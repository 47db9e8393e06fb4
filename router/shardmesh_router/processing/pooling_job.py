"""A request to embed or to score, turned into what the scheduler takes, and its result."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from shardmesh_protos.v1.dispatch_pb2 import RequestUpdate, Submission
from shardmesh_protos.v1.tokens_pb2 import Sampling
from shardmesh_router.errors import InputTooLong, Invalid, NotFinite, TooLong
from shardmesh_router.pooling import MAX_INPUT_TOKENS, EmbedOptions, Input, Pooled, PoolingRequest
from shardmesh_router.request import Caller
from shardmesh_router.routing.catalog import Target

_TEXTS_AT_ONCE = 64  # a bad input is found before many more are tokenized
_TRACED_INPUTS = 8  # or a trace would grow with its request
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class PoolingJob:
    def __init__(self, target: Target, request: PoolingRequest, caller: Caller) -> None:
        self.target = target
        self._request, self._options, self._caller = request, request.options, caller
        self._card = card = target.model.card.pooling
        assert target.model.pooling_tokenizer
        self._tokenizer = target.model.pooling_tokenizer
        self._inputs: list[list[int]] = []
        self._unpooled: list[int] = []  # of each, the first tokens that are left out
        self._prompt, self._dimensions = card.prompts.get(card.default_prompt, ""), card.dimensions
        most = self._options.truncate_prompt_tokens
        if most and most > target.context:
            raise TooLong(
                f"It is over this model's limit of {target.context} tokens. -1 stands for that.",
                "truncate_prompt_tokens",
            )
        self._limit = most if most and most > 0 else target.context
        if isinstance(self._options, EmbedOptions):
            self._read_embed_options(self._options)

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self._inputs))

    @property
    def least_length(self) -> int:
        return max(map(len, self._inputs))

    def encode(self) -> None:
        request, prompts = self._request, self._card.prompts
        if request.queries is None:
            self._add(request.inputs, self._prompt, request.field)
        elif self._card.task == "score":
            self._add(request.inputs, self._prompt, request.field, request.queries)
        else:  # the score is the cosine of two embeddings
            self._add(request.queries, prompts.get("query") or self._prompt, "query")
            named = (prompts[name] for name in _DOCUMENT_PROMPTS if prompts.get(name))
            self._add(request.inputs, next(named, self._prompt), request.field)

    def submissions(self, trace_context: Mapping[str, str]) -> list[Submission]:
        shared = Submission(
            max_tokens=1,
            priority=self._options.priority,
            cache_salt=self._options.cache_salt,
            client=self._caller.client,
            adapter=self.target.adapter.digest,
            sampling=Sampling(top_p=1, repetition_penalty=1),
        )
        submissions = []
        for index, token_ids in enumerate(self._inputs):
            submissions.append(one := Submission(token_ids=token_ids))
            one.MergeFrom(shared)
            one.sampling.unpooled_tokens, one.sampling.choice = self._unpooled[index], index
            one.is_untraced = index >= _TRACED_INPUTS
            if not one.is_untraced:
                one.trace_context.update(trace_context)
        return submissions

    def result(self, updates: Sequence[RequestUpdate]) -> Pooled:
        data = b"".join(update.token.pooled for update in updates)
        values = np.frombuffer(data, "<f4").reshape(len(updates), -1)
        if not np.isfinite(values).all():
            raise NotFinite(
                "The model's result is not a number. Its activations may be too large for 16 bits: "
                "start the scheduler with --dtype float32."
            )
        size, inputs = self.target.model.card.vocab_size, self._inputs
        if self._card.has_token_types and self._card.task == "score":
            inputs = [[token % size for token in one] for one in inputs]
        return Pooled(
            self.target.name,
            self.target.fingerprint,
            self._finished(values),
            inputs[-len(self._request.inputs) :],
            self.prompt_tokens,
            sum(update.cached_tokens for update in updates),
        )

    def _finished(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        asked, queries = self._options.use_activation, self._request.queries
        activates = self._card.has_activation if asked is None else asked
        if queries is None:
            values = values[:, : self._dimensions]
            return _normalized(values) if activates else values
        if self._card.task == "score":
            scores = np.exp(-np.logaddexp(0, -values[:, 0])) if activates else values[:, 0]
        else:
            values = _normalized(values)
            scores = (values[: len(queries)] * values[len(queries) :]).sum(1)
        return np.asarray(scores, np.float32)

    def _read_embed_options(self, options: EmbedOptions) -> None:
        if (options.dimensions or 0) > self._dimensions:
            raise Invalid(f"This model's embeddings have only {self._dimensions}.", "dimensions")
        self._dimensions = options.dimensions or self._dimensions
        if (name := options.prompt_name) is None:
            return
        if name and name not in self._card.prompts:
            names = ", ".join(map(repr, sorted(self._card.prompts))) or "none"
            fix = "Leave it out, and put any prefix into the text."
            raise Invalid(f"This model's prompts are: {names}. {fix}", "prompt_name")
        self._prompt = self._card.prompts.get(name, "")

    def _add(
        self, inputs: Sequence[Input], prompt: str, field: str, queries: Sequence[str] = ()
    ) -> None:
        special, total = self._options.add_special_tokens, self.prompt_tokens
        unpooled = 0
        if prompt and self._card.excludes_prompt:
            unpooled = self._tokenizer.prompt_length(prompt, adds_special_tokens=special)
        encode = self._rendered if self._tokenizer.has_template else self._plain
        for index, ids in enumerate(encode(inputs, prompt, field, queries)):
            if len(ids) > self._limit:
                raise InputTooLong(self._limit, len(ids), f"{field}[{index}]")
            if not ids:
                raise Invalid("It is empty. Give at least one token.", f"{field}[{index}]")
            if (total := total + len(ids)) > MAX_INPUT_TOKENS:
                limit = f"They have over {MAX_INPUT_TOKENS} tokens together."
                raise Invalid(f"{limit} Send several requests.", field)
            self._inputs.append(self._without_padding(ids))
            self._unpooled.append(unpooled * isinstance(inputs[index], str))

    def _plain(
        self, inputs: Sequence[Input], prompt: str, field: str, queries: Sequence[str]
    ) -> Iterator[list[int]]:
        tokenizer, special = self._tokenizer, self._options.add_special_tokens
        room = self._limit - special * tokenizer.special_count(1 + bool(queries))
        if room <= bool(queries):
            raise Invalid("It leaves no room beside the special tokens.", "truncate_prompt_tokens")
        firsts = self._each(queries, prompt)
        shared = [next(firsts)] if len(queries) == 1 else []
        for index, ids in enumerate(self._each(inputs, "" if queries else prompt)):
            if not isinstance(given := inputs[index], str):
                yield self._given_ids(given, f"{field}[{index}]")
                continue
            texts = [*(shared or ([next(firsts)] if queries else [])), ids]
            if self._options.truncate_prompt_tokens:
                kept = _longest_first([*map(len, texts)], room)
                texts = [one[:count] for one, count in zip(texts, kept, strict=True)]
            for one in texts:
                self.target.model.check_ids(one, f"{field}[{index}]")
            yield tokenizer.joined(texts, adds_special_tokens=special)

    def _rendered(
        self, inputs: Sequence[Input], prompt: str, field: str, queries: Sequence[str]
    ) -> Iterator[list[int]]:
        """The texts are cut, and never what the template puts around them."""
        tokenizer, limit = self._tokenizer, self._limit
        for index, given in enumerate(inputs):
            place = f"{field}[{index}]"
            if not isinstance(given, str):
                yield self._given_ids(given, place)
                continue
            texts = [queries[index % len(queries)], given] if queries else [given]
            texts = [tokenizer.first_tokens(text, 2 * limit) for text in texts]
            while True:
                (ids,) = tokenizer.tokens([tokenizer.rendered(texts, prompt, place)], 4 * limit)
                if len(ids) <= limit or not (self._options.truncate_prompt_tokens and any(texts)):
                    break
                lengths = [*map(len, tokenizer.tokens(texts, 2 * limit))]
                kept = _longest_first(lengths, max(0, sum(lengths) - len(ids) + limit))
                shorter = [*map(tokenizer.first_tokens, texts, kept)]
                texts = shorter if shorter != texts else [text[:-1] for text in texts]
            self.target.model.check_ids(ids, place)
            yield ids

    def _each(self, inputs: Sequence[Input], prompt: str) -> Iterator[list[int]]:
        for start in range(0, len(inputs), _TEXTS_AT_ONCE):
            some = inputs[start : start + _TEXTS_AT_ONCE]
            texts = [prompt + one if isinstance(one, str) else "" for one in some]
            yield from self._tokenizer.tokens(texts, self._limit)

    def _given_ids(self, given: Sequence[int], field: str) -> list[int]:
        self.target.model.check_ids(given, field)
        return list(given[: self._limit] if self._options.truncate_prompt_tokens else given)

    def _without_padding(self, ids: list[int]) -> list[int]:
        if self._card.HasField("padding_token_id"):
            while ids[1:2] and ids[-1] == self._card.padding_token_id:
                ids.pop()
        return ids


def _longest_first(lengths: list[int], room: int) -> list[int]:
    """How much of each text stays. The longer of a pair is cut first, and keeps an odd token."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter][:: 1 if lengths[0] <= lengths[1] else -1]


def _normalized(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.maximum(lengths, 1e-12), np.float32)
