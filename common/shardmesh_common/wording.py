"""Numbers and lists as they stand in messages."""

from collections.abc import Iterable


def size(count: float) -> str:
    for unit, name in ((2**30, "GiB"), (2**20, "MiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count / 2**10:.0f} KiB"


def listed(items: Iterable[object], most: int = 8) -> str:
    """Each item once, as in "a, b and c", or "a, b and 5 more"."""
    words = list(dict.fromkeys(map(str, items)))
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
