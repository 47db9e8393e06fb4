"""One line per event, on standard error."""

import logging
import re
import time

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Keep names from other hosts or from files from forging a line or driving the terminal."""
    return _CONTROL_CHARACTERS.sub(" ", text)


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def configure_logging(service: str) -> None:
    handler = logging.StreamHandler()
    line = f"%(asctime)s %(levelname)-7s {service:<9} %(message)s"
    handler.setFormatter(_OneLineFormatter(line, datefmt="%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("cli", "common", "models", "router", "scheduler", "worker"):
        logging.getLogger(f"shardmesh_{package}").setLevel(logging.INFO)


class ProgressLog:
    """Shows long work as a line a second at first, and less often as it goes on."""

    def __init__(self, logger: logging.Logger, what: str) -> None:
        self._logger = logger
        self._what = what
        self._started = self._due = time.monotonic()

    def update(self, share: float) -> bool:
        """Log the share that is done if a line is due, and say whether one was."""
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + min(max(1, (now - self._started) / 10), 15)
        self._logger.info("%s: %.0f%%", self._what, 100 * share)
        return True
