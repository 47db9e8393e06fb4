"""The served model's tokenizer and defaults, as the scheduler sent them."""

import logging
import random
import time
from collections.abc import Collection, Sequence
from typing import Any

from shardmesh_common.errors import OperatorError
from shardmesh_protos.v1.dispatch_pb2 import ModelCard
from shardmesh_protos.v1.tokens_pb2 import GrammarVocabulary
from shardmesh_router.bounded_cache import BoundedCache
from shardmesh_router.errors import ContextOverflow, Invalid
from shardmesh_router.pooling import Operation
from shardmesh_router.processing.answer import EncodedPrompt
from shardmesh_router.processing.chat.markup import Markup
from shardmesh_router.processing.chat.messages import Chat
from shardmesh_router.processing.chat.template import Template, TemplateError
from shardmesh_router.processing.grammar.builder import GrammarBuilder
from shardmesh_router.processing.images.placeholders import ImagePlaceholders
from shardmesh_router.processing.images.sources import LoadedImage
from shardmesh_router.processing.pooling_tokenizer import PoolingTokenizer
from shardmesh_router.processing.tokenizer import load_tokenizer
from shardmesh_router.processing.vocabulary import Vocabulary
from shardmesh_router.request import Params, Prompt
from shardmesh_router.validation import validate

_log = logging.getLogger(__name__)
_FIRST_CHARACTERS = 2**15


class Model:
    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.loaded_at = int(time.time())
        self.seeds = random.Random(card.seed if card.HasField("seed") else None)
        self.defaults = _checked_defaults(card)
        self._tokenizer = load_tokenizer(card)
        self.pooling_tokenizer = None
        if card.HasField("pooling"):
            self.pooling_tokenizer = PoolingTokenizer(self._tokenizer, card)
        self.template = _checked_template(self._tokenizer, card)
        self._other_templates = BoundedCache[str, Template](8)
        self.vocabulary = Vocabulary(self._tokenizer)
        ends = {*card.eos_token_ids, self._tokenizer.eos_token_id} - {None}
        self.eos_token_ids = sorted(token for token in ends if token < card.vocab_size)
        # One that is also ordinary text would end an answer in the middle of its grammar.
        silent = self.vocabulary.special_ids.union(self.vocabulary.added_ids.values())
        self.grammar_eos_token_ids = [token for token in self.eos_token_ids if token in silent]
        self.grammars = GrammarBuilder(self._grammar_vocabulary())
        self._placeholders = None
        if card.images.most:
            self._placeholders = ImagePlaceholders(card.images, self._tokenizer)

    @property
    def task(self) -> str:
        return self.card.pooling.task or "generate"

    def can(self, operation: Operation) -> bool:
        return operation == self.task or (operation, self.task) == ("score", "embed")

    def images_of(self, prompt: Prompt) -> dict[str, str | bytes]:
        """By the names of their fields."""
        found = {}
        for number, message in enumerate(prompt.messages if isinstance(prompt, Chat) else ()):
            for index, source in message.images.items():
                found[field := f"messages[{number}].content[{index}]"] = source
                if why := self.card.images.why_off:
                    raise Invalid(f"Images are off, because {why}. Send text alone.", field)
                if not self._placeholders:
                    raise Invalid("This model takes no images. Send text alone.", field)
                if message.role != "user":
                    raise Invalid("Only a user's message may have images.", field)
                if len(found) > (most := self.card.images.most):
                    raise Invalid(f"A request may have {most} images at most.", field)
        return found

    def encode(
        self, prompt: str | Chat, context: int, params: Params, images: Sequence[LoadedImage]
    ) -> EncodedPrompt:
        """Tokenize a text of up to twice the context. A longer one is read only in part."""
        text, markup = (prompt, Markup()) if isinstance(prompt, str) else self._render(prompt)
        if (special := params.add_special_tokens) is None:
            special = isinstance(prompt, str)  # a template writes its own special tokens
        characters = max(2 * context, _FIRST_CHARACTERS)
        keeps_end = params.truncate_prompt_tokens is not None and not images
        while True:
            part = text[-characters:] if keeps_end else text[:characters]
            ids = self._tokenizer.encode(part, add_special_tokens=special, verbose=False)
            if len(part) == len(text) and len(ids) <= 2 * context:
                break
            if len(ids) > 2 * context:
                if keeps_end:
                    break
                field = "prompt" if isinstance(prompt, str) else "messages"
                note = " Only the prompt's start was counted." * (len(part) < len(text))
                raise ContextOverflow(context, len(ids), params.max_tokens or 1, field, note)
            characters *= 2
        if special and ids[:2] == [self._tokenizer.bos_token_id] * 2:  # the text has its own
            del ids[0]
        if not (images and self._placeholders):
            return EncodedPrompt(list(ids), markup=markup)
        ids, placed = self._placeholders.fill(list(ids), images)
        return EncodedPrompt(ids, markup=markup, images=placed)

    def spellings(self, word: str) -> set[tuple[int, ...]]:
        """Its tokens at the start of a text, and after a space."""
        texts = word.lstrip(), f" {word.lstrip()}"
        found = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return {tuple(ids) for ids in found if ids and max(ids) < self.card.vocab_size}

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.vocabulary.decode([one for one in token_ids if one < self.vocabulary.size])

    def check_ids(self, token_ids: Collection[int], field: str) -> None:
        size = self.card.vocab_size
        if token_ids and (min(token_ids) < 0 or max(token_ids) >= size):
            raise Invalid(f"Token ids must be from 0 to {size - 1}.", field)

    def _render(self, chat: Chat) -> tuple[str, Markup]:
        if not (source := chat.chat_template):
            return self.template(chat)
        if not (template := self._other_templates.get(source)):
            try:
                template = Template(self._tokenizer, self.card, source)
            except TemplateError as error:
                raise Invalid("It cannot be used.", "chat_template", str(error)) from None
            self._other_templates.put(source, template)
        return template(chat)

    def _grammar_vocabulary(self) -> GrammarVocabulary | None:
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if not backend or not self.grammar_eos_token_ids or self.pooling_tokenizer:
            return None
        return GrammarVocabulary(
            tokenizer_json=backend.to_str(),
            size=max(self.card.vocab_size, self.vocabulary.size),
            eos_token_ids=self.grammar_eos_token_ids,
        )


def _checked_template(tokenizer: Any, card: ModelCard) -> Template:
    try:
        template = Template(tokenizer, card, card.chat_template or None)
    except TemplateError as error:
        fix = "Give the scheduler a correct one with --chat-template FILE."
        raise OperatorError(f"{error} {fix}") from None
    if template.doubt and not card.HasField("pooling"):
        _log.warning(
            "The chat template of %s %s. %s--chat-template or --tool-call-parser can change that.",
            *(card.name, template.doubt),
            "" if template.traits.lists_tools else "The router uses its own tool prompt. ",
        )
    return template


def _checked_defaults(card: ModelCard) -> dict[str, Any]:
    defaults = {}
    for name, value in sorted(card.sampling_defaults.items()):
        try:
            params = validate(Params, {name: value})
            defaults[name] = getattr(params, name)
        except Invalid as error:
            _log.warning("A default of the model's generation config is not used. %s", error)
    if defaults:
        _log.info("Sampling defaults from the model's generation config: %s", defaults)
    return defaults
