"""Reads --lora-modules and --allowed-lora-sources."""

import contextlib
import json
from typing import Any

from shardmesh_common.adapter_entries import MAX_NAME_CHARS, is_adapter_name
from shardmesh_common.errors import OperatorError


def items_of(text: str | None) -> list[Any]:
    """Several values come as a JSON list, or with commas between them."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text or "[]"), list | dict):
            return found if isinstance(found, list) else [found]
    return [item.strip() for item in str(text).split(",") if item.strip()]


def lora_modules(text: str | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items_of(text):
        name, location = _name_and_location(item)
        if not is_adapter_name(name) or not location:
            raise OperatorError(
                f"--lora-modules takes NAME=FOLDER or NAME=HUB_NAME, not {str(item)[:300]!r}. "
                f"A name has 1 to {MAX_NAME_CHARS} printable characters."
            )
        if found.setdefault(name, location) != location:
            raise OperatorError(f"--lora-modules has the name {name!r} twice. Rename one.")
    return found


def _name_and_location(item: object) -> tuple[str, str]:
    """vLLM also takes a JSON object for each."""
    with contextlib.suppress(ValueError, RecursionError):
        item = json.loads(item) if isinstance(item, str) and item.startswith("{") else item
    if isinstance(item, dict):
        return str(item.get("name") or ""), str(item.get("path") or "")
    name, _, location = str(item).partition("=")
    return name.strip(), location.strip()
