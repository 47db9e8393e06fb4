"""Loads the adapters that calls of `LLM` name, and unloads those that are long unused."""

import itertools
import os
from collections.abc import Sequence

from shardmesh._client import Client
from shardmesh._errors import InvalidRequestError
from shardmesh._params import LoRARequest

Adapters = LoRARequest | Sequence[LoRARequest | None] | None
_KEPT = 64


class LoadedAdapters:
    def __init__(self, client: Client, *, is_enabled: bool) -> None:
        self._client, self._is_enabled = client, is_enabled
        self._names: dict[tuple[str, int, str], str] = {}  # the least recently used first
        self._numbers = itertools.count(2)

    def names(self, given: Adapters, count: int) -> list[str]:
        """The `model` of each of so many prompts."""
        each = given if isinstance(given, Sequence) else [given] * count
        if len(each) != count:
            wrong = f"lora_request: There are {len(each)} for {count} prompts."
            raise InvalidRequestError(wrong, "lora_request")
        names = {one: self._name(one) for one in dict.fromkeys(each) if one}
        for key in list(self._names)[: -max(_KEPT, len(names))]:
            self._client.unload_lora_adapter(self._names.pop(key))
        return [names[one] if one else "" for one in each]

    def _name(self, asked: LoRARequest) -> str:
        if not self._is_enabled:
            raise InvalidRequestError(
                "lora_request: Create the LLM with enable_lora=True.", "lora_request"
            )
        if not asked.lora_path:
            return asked.lora_name
        path = os.path.expanduser(asked.lora_path)
        key = asked.lora_name, asked.lora_int_id, os.path.abspath(path)
        if not (name := self._names.get(key)) or asked.load_inplace:
            is_taken = asked.lora_name in self._names.values()
            name = name or asked.lora_name + f"-{next(self._numbers)}" * is_taken
            location = key[2] if os.path.exists(path) else path
            self._client.load_lora_adapter(name, location, load_inplace=True)
        self._names.pop(key, None)
        self._names[key] = name
        return name
