"""The bytes that each token stands for."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(0x100 + index): byte for index, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = {id for id in added if added[id].special} | {*tokenizer.all_special_ids}
        self.added_ids = {token.content: id for id, token in added.items()}
        self.size = max(len(tokenizer), max(added, default=0) + 1)
        # Decoders drop a leading space at the start of a text, so tokens are read after a letter.
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self._known: dict[int, bytes] = {}
        self._within: dict[tuple[str, ...], dict[str, int]] = {}

    def added_within(self, delimiters: tuple[str, ...]) -> dict[str, int]:
        """The added tokens that they are made of. Gemma's for runs of white space do not count."""
        if delimiters not in self._within:
            text = "\0".join(delimiters)
            self._within[delimiters] = {
                token: id for token, id in self.added_ids.items() if token.strip() and token in text
            }
        return self._within[delimiters]

    def bytes_of(self, token_id: int) -> bytes:
        if token_id not in self._known:
            self._known[token_id] = self._look_up(token_id)
        return self._known[token_id]

    def _look_up(self, token_id: int) -> bytes:
        piece = self._tokenizer.convert_ids_to_tokens(token_id)
        if not isinstance(piece, str):  # a row that pads the model's vocabulary
            return b""
        text = self.decode([*self._anchor, token_id])[self._anchor_length :]
        if "\ufffd" in text:  # probably a part of a character, which only the piece can tell
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(letter in _ALPHABET for letter in piece):
                return bytes(_ALPHABET[letter] for letter in piece)
        return text.encode()

    def names(self, token_ids: list[int]) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(token_ids))

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
