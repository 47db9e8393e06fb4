"""The frequencies of rotary position embeddings."""

import math
from typing import Any

from shardmesh_models.errors import ModelError
from shardmesh_models.json_files import positive_number


def rope_frequencies(config: dict[str, Any], head_size: int) -> tuple[float, ...]:
    """Radians per position, for each pair of a head's dimensions."""
    # transformers 5 writes rope_parameters; earlier releases wrote rope_scaling and rope_theta.
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ModelError(f"config.json: the rope parameters must be an object, not {given!r}.")
    rope = {**config, **given}
    theta = positive_number(rope, "rope_theta", 10_000)
    plain = [theta ** (-pair / head_size) for pair in range(0, head_size, 2)]
    match given.get("rope_type", given.get("type", "default")):
        case "default":
            return tuple(plain)
        case "llama3":
            return tuple(_stretch_like_llama3(frequency, rope) for frequency in plain)
        case kind:
            raise ModelError(f"Rope scaling {kind!r} is not supported, only default and llama3.")


def _stretch_like_llama3(frequency: float, rope: dict[str, Any]) -> float:
    """Slow rotations are slowed by `factor`, fast ones stay, and those between are blended."""
    slowed = frequency / positive_number(rope, "factor")
    low, high = positive_number(rope, "low_freq_factor"), positive_number(rope, "high_freq_factor")
    turns = positive_number(rope, "original_max_position_embeddings") * frequency / math.tau
    if turns <= low:
        return slowed
    if turns >= high:
        return frequency
    return slowed + (frequency - slowed) * (turns - low) / (high - low)
