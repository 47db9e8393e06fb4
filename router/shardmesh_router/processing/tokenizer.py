"""Loads a tokenizer from the files that the scheduler sent."""

import base64
import contextlib
import functools
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardmesh_common.errors import OperatorError
from shardmesh_common.imports import gc_paused
from shardmesh_protos.v1.dispatch_pb2 import ModelCard

# Kimi's tiktoken.model has only the vocabulary. How text is split into words is in the model's own
# code, which never runs here, and transformers would silently take another model's rule.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_KIMI_WORDS = (
    r"\p{Han}+",
    r"[^\r\n\p{L}\p{N}]?" + f"{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"[^\r\n\p{L}\p{N}]?" + f"{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_KIMI_RESERVED_TOKENS = 256
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@functools.cache
def auto_tokenizer() -> Any:
    """Import transformers, which takes seconds, without letting it pull in torch."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with gc_paused():
        from transformers import AutoTokenizer

    return AutoTokenizer


def load_tokenizer(card: ModelCard) -> Any:
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmesh-tokenizer-"))
            for name, content in card.files.items():
                if name != _TOOL_TEMPLATE:
                    Path(folder, Path(name).name).write_bytes(content)
        except OSError as error:
            raise OperatorError(
                f"Cannot write the tokenizer of {card.name} to a temporary folder: "
                f"{error.strerror}. Free some space there, or name another folder in TMPDIR."
            ) from None
        try:
            loader = auto_tokenizer()
            if "tiktoken.model" in card.files:
                _write_kimi_tokenizer(Path(folder))
            # AutoTokenizer reads the config too, and fails on a type that transformers lacks.
            model_type = json.loads(card.files.get("config.json", "{}")).get("model_type")
            if "tiktoken.model" in card.files or model_type == "kimi_k2":
                from transformers import PreTrainedTokenizerFast

                loader = PreTrainedTokenizerFast
            tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise OperatorError(
                f"Cannot load the tokenizer of {card.name}: {error} "
                "Give the scheduler another with --tokenizer."
            ) from None
    # From the file, transformers would drop a default template that is in tokenizer_config.json.
    if for_tools := card.files.get(_TOOL_TEMPLATE, b"").decode():
        others = tokenizer.chat_template or for_tools
        others = others if isinstance(others, dict) else {"default": others}
        tokenizer.chat_template = others | {"tool_use": for_tools}
    return tokenizer


def _write_kimi_tokenizer(folder: Path) -> None:
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if "tokenization_kimi" not in str(config.get("auto_map")):
        raise ValueError("it has a tiktoken.model that is not Kimi's, and no tokenizer.json.")
    words = (folder / "tiktoken.model").read_bytes().split()
    ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
    converter: Any = TikTokenConverter(pattern="|".join(_KIMI_WORDS))
    converter.load_tiktoken_bpe = lambda _: ranks
    tokenizer, named = converter.converted(), config.get("added_tokens_decoder", {})
    for token_id in range(len(ranks), len(ranks) + _KIMI_RESERVED_TOKENS):
        token = named.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        is_special = token.get("special", True)
        tokenizer.add_tokens([AddedToken(token["content"], normalized=False, special=is_special)])
    tokenizer.save(str(folder / "tokenizer.json"))
