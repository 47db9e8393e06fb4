"""Text files as editors save them."""

import codecs
from pathlib import Path

from shardmesh_common.errors import OperatorError

_MAX_BYTES = 2**20


def encoding_of(start: bytes) -> str:
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_wide else "utf-8-sig"


def read_text(file: Path, flag: str) -> str:
    """Read UTF-8 or UTF-16, with any byte-order mark and any line ends."""
    try:
        with file.expanduser().open("rb") as opened:
            data = opened.read(_MAX_BYTES + 1)
    except OSError as error:
        raise OperatorError(f"{flag}: cannot read {file}: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise OperatorError(f"{flag}: {file} is over 1 MiB. Is it the right file?")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise OperatorError(f"{flag}: {file} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
