"""A model's JSON files, which people edit by hand."""

import json
import math
from pathlib import Path
from typing import Any

from shardmesh_models.errors import ModelError


def read_json(file: Path) -> Any:
    """Read JSON in any Unicode encoding, with or without a byte-order mark."""
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON: {error}. Mend it or copy it again.") from None


def read_object(file: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(file), dict):
        raise ModelError(f"{file} must hold a JSON object.")
    return content


def positive_number(config: dict[str, Any], key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"config.json: {key} must be a positive number, not {value!r}.")
    return value


def positive_integer(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = positive_number(config, key, default)
    if value != int(value):
        raise ModelError(f"config.json: {key} must be a whole number, not {value!r}.")
    return int(value)


def switch(config: dict[str, Any], key: str) -> bool:
    value = config.get(key) or False
    if value not in (True, False):
        raise ModelError(f"config.json: {key} must be true or false, not {value!r}.")
    return bool(value)
