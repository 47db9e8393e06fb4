"""One line per event, on standard error."""

import logging
import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


class _OneLineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Names that come from other hosts or from files cannot forge a line or drive the terminal.
        return _CONTROL_CHARACTERS.sub(" ", super().formatMessage(record))


def configure_logging(service: str) -> None:
    handler = logging.StreamHandler()
    line = f"%(asctime)s %(levelname)-7s {service:<9} %(message)s"
    handler.setFormatter(_OneLineFormatter(line, datefmt="%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for package in ("cli", "common", "models", "router", "scheduler", "worker"):
        logging.getLogger(f"shardmesh_{package}").setLevel(logging.INFO)
