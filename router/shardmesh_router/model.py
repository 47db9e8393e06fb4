"""The served model's tokenizer and chat template, as the scheduler sent them."""

import functools
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jinja2

from shardmesh_common.errors import OperatorError
from shardmesh_protos.v1.dispatch_pb2 import ModelCard
from shardmesh_router.errors import Invalid
from shardmesh_router.request import Chat
from shardmesh_router.vocabulary import Vocabulary

_FIRST_CHARACTERS = 2**15


@functools.cache
def auto_tokenizer() -> Any:
    """Import transformers, which takes seconds, without letting it pull in torch."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    return AutoTokenizer


class Model:
    def __init__(self, card: ModelCard) -> None:
        self.card = card
        self.loaded_at = int(time.time())
        self.seeds = random.Random(card.seed if card.HasField("seed") else None)
        self._tokenizer = _load_tokenizer(card)
        if card.HasField("chat_template"):
            self._tokenizer.chat_template = card.chat_template
        self._check_template()
        self.vocabulary = Vocabulary(self._tokenizer)
        self.eos_token_ids = sorted({*card.eos_token_ids, self._tokenizer.eos_token_id} - {None})

    @property
    def has_chat_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def encode(self, prompt: str | Chat, field: str, context: int) -> list[int]:
        """Tokenize a text of up to twice the context. A longer one is not read to its end."""
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        special = isinstance(prompt, str)  # a template writes its own special tokens
        characters = max(2 * context, _FIRST_CHARACTERS)
        while True:
            beginning = text[:characters]
            ids = self._tokenizer.encode(beginning, add_special_tokens=special, verbose=False)
            if len(ids) > 2 * context:
                raise Invalid(
                    f"It is over twice the context of {context} tokens. Shorten the input.", field
                )
            if len(beginning) == len(text):
                return list(ids)
            characters *= 2

    def _render(self, chat: Chat) -> str:
        if not self.has_chat_template:
            raise Invalid(
                "This model has no chat template. Send a plain prompt, "
                "or start the scheduler with --chat-template FILE.",
                "messages",
            )
        try:
            return self._apply_template([message.model_dump() for message in chat.messages])
        except Exception as error:  # a template is a program, and may raise anything
            raise Invalid(f"The chat template refused them: {error}"[:500], "messages") from None

    def _apply_template(self, messages: list[dict[str, str]]) -> str:
        render = self._tokenizer.apply_chat_template
        return str(render(messages, add_generation_prompt=True, tokenize=False))

    def _check_template(self) -> None:
        try:
            self._apply_template([{"role": "user", "content": "Hello"}])
        except jinja2.TemplateSyntaxError as error:
            raise OperatorError(
                f"The chat template has an error in line {error.lineno}: {error.message} "
                "Give the scheduler a correct one with --chat-template FILE."
            ) from None
        except Exception:  # there is none, or it wants another conversation
            return


def _load_tokenizer(card: ModelCard) -> Any:
    with tempfile.TemporaryDirectory(prefix="shardmesh-tokenizer-") as folder:
        for name, content in card.files.items():
            Path(folder, Path(name).name).write_bytes(content)
        try:
            return auto_tokenizer().from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise OperatorError(
                f"Cannot load the tokenizer of {card.name}: {error} "
                "Give the scheduler another with --tokenizer."
            ) from None
