"""The records of an input file, one at a time: JSON lines, CSV rows or lines of text."""

import csv
import io
import itertools
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardmesh_common.errors import OperatorError
from shardmesh_common.text_files import encoding_of

_log = logging.getLogger(__name__)
_MAX_LINE = 8 * 2**20  # as much as a router takes
_HEADER_WITHIN = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_NOT_UTF8 = re.compile("[\udc80-\udcff\0]")
_OTHER_FORMATS = {
    b"PK\3\4": "a workbook or an archive",
    b"\x1f\x8b": "compressed",
    b"PAR1": "Parquet",
}


class Record(NamedTuple):
    line: int
    fields: dict[str, Any]
    fault: str = ""


Line = tuple[int, str]


def read_records(file: Path, raw: io.BufferedReader, column: str = "prompt") -> Iterator[Record]:
    """A record's `column` is its prompt."""
    records = _records(file, raw, column := _plain_name(column))
    return records if column == "prompt" else (_with_prompt(one, column) for one in records)


def _with_prompt(record: Record, column: str) -> Record:
    fields = dict(record.fields)
    if record.fault:
        return record
    if column not in fields:
        return record._replace(fault=f"It has no {column}, which --prompt-column names.")
    fields["prompt"] = fields.pop(column)
    return record._replace(fields=fields)


def _records(file: Path, raw: io.BufferedReader, column: str) -> Iterator[Record]:
    """The format is that of the file's suffix, or else of its first line."""
    start = raw.peek(4)
    for magic, kind in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise OperatorError(f"{file} is {kind}. Save it as JSONL, CSV or plain text.")
    encoding = encoding_of(start)
    if encoding != "utf-16" and b"\0" in start[:4]:
        raise OperatorError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    # A wrong byte spoils only its own row.
    errors = "replace" if encoding == "utf-16" else "surrogateescape"
    numbered = _lines(io.TextIOWrapper(raw, encoding, errors))
    first = next((line for line in numbered if line[1].strip()), None)
    if first is None:
        raise OperatorError(f"{file} is empty.")
    lines = itertools.chain([first], numbered)
    suffix, opening = file.suffix.lower(), first[1].strip()
    if suffix in (".csv", ".tsv"):
        return _table(file, lines, column)
    is_json = suffix in (".jsonl", ".ndjson", ".json")
    if is_json and (opening.startswith("[") or opening == "{"):
        raise OperatorError(f"{file} must have one JSON object on each line. `jq -c` writes those.")
    read = _json_record if is_json or re.match(r'\{\s*".*\}$', opening) else _text_record
    return (_faulty(number, text) or read(number, text) for number, text in lines if text.strip())


def _lines(text: io.TextIOWrapper) -> Iterator[Line]:
    """A line that is too long is cut short, but still too long."""
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE + 1), ""), 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = text.readline(_MAX_LINE)
        yield number, line.removeprefix("\ufeff")  # files that were joined have several


def _faulty(number: int, text: str) -> Record | None:
    if len(text) > _MAX_LINE:
        return Record(number, {}, f"It is over the limit of {_MAX_LINE >> 20} MiB.")
    if _NOT_UTF8.search(text):
        return Record(number, {}, "It has a NUL byte, or is not UTF-8. Save the file as UTF-8.")
    return None


def _text_record(number: int, text: str) -> Record:
    return Record(number, {"prompt": text.rstrip()})


def _json_record(number: int, text: str) -> Record:
    try:
        value = json.loads(text.strip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        return Record(number, {}, f"It is not valid JSON: {getattr(error, 'msg', error)}.")
    if isinstance(value, str):
        return Record(number, {"prompt": value})
    if not isinstance(value, dict):
        return Record(number, {}, "It must be a JSON object, or a prompt as a JSON string.")
    return Record(number, {_plain_name(key): one for key, one in value.items()})


def _plain_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _table(file: Path, lines: Iterator[Line], column: str) -> Iterator[Record]:
    for skipped, (number, text) in enumerate(itertools.islice(lines, _HEADER_WITHIN)):
        readings = [(_header(text, separator, column), separator) for separator in _SEPARATORS]
        names, separator = max(readings, key=lambda one: len(one[0]))
        if not names:
            continue
        if skipped:
            _log.info("The header is in line %d. The lines above it are ignored.", number)
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise OperatorError(f"{file} has two columns named {twice[0]}. Rename one.")
        # With one column, a spreadsheet may leave a prompt's commas unquoted.
        separator = separator if len(names) > 1 else _NO_SEPARATOR
        return _rows(lines, names, separator, number, is_spaced=f"{separator} " in text)
    raise OperatorError(
        f"{file} needs a header line with a column named {column}. --prompt-column names another."
    )


def _header(text: str, separator: str, column: str) -> list[str]:
    cells = next(csv.reader([text[:65536].strip("\n")], delimiter=separator, skipinitialspace=True))
    names = list(map(_plain_name, cells))
    return names if column in names else []


def _rows(
    lines: Iterator[Line], names: list[str], separator: str, before: int, *, is_spaced: bool
) -> Iterator[Record]:
    csv.field_size_limit(_MAX_LINE)
    texts = (text for _, text in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    while True:
        number = before + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = before + reader.line_num
            yield Record(number, {}, f"Check its quotes, up to line {last}: {error}.")
            continue
        if any(cell.strip() for cell in cells[len(names) :]):
            yield Record(
                number, {}, "It has more cells than the header. Quote the cells with text."
            )
        elif fields := {
            name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()
        }:
            yield _faulty(number, "".join(cells)) or Record(number, fields)
