"""Errors that cross packages."""

# Trailing gRPC metadata that names the field of a refused request.
FIELD_METADATA_KEY = "shardmesh-field"


class OperatorError(Exception):
    """A mistake that the operator can mend. It is shown as a message, without a traceback."""
