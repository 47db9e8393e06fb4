"""How long a host that was lost must stay before groups pause to take it back."""

import math
import time

_HOLD_SECONDS = (5, 30, 120, 600)  # after its first loss, its second, and so on
_FLAPS_FROM = 3  # losses. From then on it is not even taken in place of a smaller layout.
_FORGET_SECONDS = 1800


class LossHistory:
    def __init__(self) -> None:
        self._losses: dict[str, tuple[int, float]] = {}  # by host: their number, and the last time

    def note(self, host: str) -> None:
        self._forget()
        self._losses[host] = self._count(host) + 1, time.monotonic()

    def hold_seconds(self, host: str) -> float:
        self._forget()
        return (0, *_HOLD_SECONDS)[min(self._count(host), len(_HOLD_SECONDS))]

    def flaps(self, host: str) -> bool:
        return self._count(host) >= _FLAPS_FROM

    def last(self, host: str) -> float:
        return self._losses.get(host, (0, -math.inf))[1]

    def _count(self, host: str) -> int:
        return self._losses.get(host, (0, 0))[0]

    def _forget(self) -> None:
        recent = time.monotonic() - _FORGET_SECONDS
        self._losses = {host: one for host, one in self._losses.items() if one[1] > recent}
