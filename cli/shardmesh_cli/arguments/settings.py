"""Turns flags as people write them for vLLM into a command's own, from any source."""

import difflib
import json
import logging
import re
from collections.abc import Collection
from typing import Any

from shardmesh_cli.arguments.vllm_flags import LIKE_AUTO, VLLM_FLAGS
from shardmesh_common.errors import Problems

_log = logging.getLogger(__name__)
_FALSE = ("false", "no", "off", "0", "n", "f")
_COUNTS = ("max-model-len", "max-num-batched-tokens")
# The flags that take several values, or a JSON object.
JSON_LISTS = ("served-model-name", "lora-modules", "allowed-lora-sources")  # one may have a comma
LISTS = (*JSON_LISTS, "api-key", "allowed-media-domains", "allowed-origins")
OBJECTS = (
    *("speculative-config", "mm-processor-kwargs", "hf-overrides", "limit-mm-per-prompt"),
    *("override-generation-config", "default-chat-template-kwargs", "pooler-config"),
)


def is_false(value: str) -> bool:
    return value.lower() in _FALSE


def joined(name: str, values: list[str]) -> str:
    if name in JSON_LISTS and len(values) > 1:
        return json.dumps(values)
    return ",".join(values)


def close_flag(name: str, known: Collection[str]) -> str:
    """Only one that differs as by a slip of the finger."""
    return next(iter(difflib.get_close_matches(name, known, 1, cutoff=0.85)), "")


class Settings:
    """Collects a source's values for the flags that are `own`."""

    def __init__(self, own: Collection[str], problems: Problems) -> None:
        self._own = own
        self._problems = problems
        self._objects: dict[str, dict[str, Any]] = {}

    def from_vllm(self, name: str, value: str) -> tuple[str, str] | None:
        """The own flag that one of vLLM's sets at once, if any. A switch has true or false."""
        flag = VLLM_FLAGS[name]
        is_off = not flag.arity and is_false(value)
        target, given = flag.renamed or ("", "")
        if target.partition(".")[0] in self._own:
            if is_off and given in ("true", "false"):
                return target, str(given == "false").lower()
            if "." not in target:
                return target, given or value
            if not is_off:
                self.add_key(target, given or value)
        elif not flag.is_refused or is_off or value in flag.harmless_values:
            remark = f" {flag.remark}" if flag.remark and not flag.is_refused else ""
            _log.info("--%s has no effect in Shardmesh, and is ignored.%s", name, remark)
        else:
            shown = f" {value}" if flag.harmless_values else ""  # another may be a secret
            self._problems.append(f"--{name}{shown} is not supported. {flag.remark}")
        return None

    def add_key(self, path: str, text: str) -> None:
        """vLLM sets one key of a JSON object with `--flag.key value`."""
        name, *steps, last = path.split(".")
        place = self._objects.setdefault(name, {})
        for step in steps:
            if not isinstance(place.setdefault(step, {}), dict):
                place[step] = {}
            place = place[step]
        try:
            place[last] = json.loads(text)
        except (ValueError, RecursionError):
            place[last] = text

    def objects(self, given: dict[str, str]) -> dict[str, str]:
        """The flags that have got keys, each with those that it was `given` as a whole."""
        merged = {}
        for name, keys in self._objects.items():
            try:
                merged[name] = json.dumps(json.loads(given.get(name, "{}")) | keys)
            except (ValueError, TypeError, RecursionError):
                self._problems.append(f"--{name} must be a JSON object.")
        return merged


def plain_value(name: str, value: str) -> str | None:
    """As the flag's own type takes it. None stands for its default."""
    if name == "max-model-len" and value.lower() in ("auto", "-1"):
        return None
    if value in LIKE_AUTO.get(name, "").split():
        _log.info("--%s %s is taken as auto.", name, value)
        return "auto"
    if name in _COUNTS and (count := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value)):
        unit = 1024 if count[2].isupper() else 1000  # as in vLLM
        return str(round(float(count[1]) * unit ** (1 + "km".index(count[2].lower()))))
    return value
