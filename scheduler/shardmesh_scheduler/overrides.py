"""Applies the flags that change a model's own config files."""

from typing import Any

from shardmesh_common.errors import OperatorError

SAMPLING_DEFAULTS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
_PENALTIES = "presence_penalty", "frequency_penalty"
_POOLING_TYPES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}


def with_overrides(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, a nested config is updated and any other value is replaced."""
    changed = dict(config)
    for key, value in overrides.items():
        is_nested = key.endswith("_config") and key != "quantization_config"
        if is_nested and isinstance(value, dict) and isinstance(changed.get(key), dict):
            changed[key] = with_overrides(changed[key], value)
            continue
        changed[key] = value
        # A wrapper's decoder reads its own config, so the key would have no effect out here.
        if isinstance(text := changed.get("text_config"), dict) and key not in config:
            changed["text_config"] = text if key.endswith("_config") else text | {key: value}
    return changed


def check_generation_overrides(overrides: dict[str, Any]) -> None:
    flag, numbers = "--override-generation-config", (*SAMPLING_DEFAULTS, *_PENALTIES)
    for key, value in overrides.items():
        if key not in (*numbers, "max_new_tokens", "eos_token_id"):
            known = ", ".join(numbers)
            raise OperatorError(
                f"{flag} has {key!r}. It takes {known}, max_new_tokens and eos_token_id."
            )
        if key in numbers and type(value) not in (int, float):
            raise OperatorError(f"{flag}: {key} must be a number.")
        if key == "max_new_tokens" and not (type(value) is int and 0 < value < 2**31):
            raise OperatorError(f"{flag}: {key} must be a positive whole number.")


def pooler_overrides(given: dict[str, Any]) -> dict[str, Any]:
    """From vLLM's names to those of `Pooling`."""
    found: dict[str, Any] = {}
    for key, value in given.items():
        if key in ("pooling_type", "seq_pooling_type") and str(value).upper() in _POOLING_TYPES:
            found["modes"] = (_POOLING_TYPES[value.upper()],)
        elif key in ("use_activation", "normalize", "activation") and isinstance(value, bool):
            found["has_activation"] = value
        else:
            raise OperatorError(
                f"--pooler-config has {key!r} as {value!r}. It takes pooling_type, which is CLS, "
                "MEAN or LAST, and use_activation, which is true or false."
            )
    return found


def sampling_defaults(generation: dict[str, Any], overrides: dict[str, Any]) -> dict[str, float]:
    """A router checks their ranges, since it owns the parameters."""
    given = {name: generation.get(name) for name in SAMPLING_DEFAULTS}
    given |= {name: overrides[name] for name in overrides.keys() & {*given, *_PENALTIES}}
    return {k: v for k, v in given.items() if isinstance(v, int | float) and abs(v) < 2**53}
