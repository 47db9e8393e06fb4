"""Errors that cross packages."""

# Trailing gRPC metadata that names the field of a refused request.
FIELD_METADATA_KEY = "shardmesh-field"


class OperatorError(Exception):
    """A mistake that the operator can mend. It is shown as a message, without a traceback."""


def require_range(flag: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise OperatorError(f"{flag} must be from {least} to {most}, not {value}.")
