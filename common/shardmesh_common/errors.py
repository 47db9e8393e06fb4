"""Errors that cross packages."""

from collections.abc import Callable, Mapping

from shardmesh_common.wording import listed
from shardmesh_protos.v1.inference_pb2 import Diagnosis

# Trailing gRPC metadata: the field of a refused request, and why the mesh is not serving.
FIELD_METADATA_KEY = "shardmesh-field"
DIAGNOSIS_METADATA_KEY = "shardmesh-diagnosis-bin"
RETRY_METADATA_KEY = "grpc-retry-pushback-ms"  # which gRPC's own retries obey


class OperatorError(Exception):
    """A mistake that the operator can fix. It is shown as a message, without a traceback."""


class Problems(list[str]):
    """An operator's mistakes, which are reported together."""

    def attempt(self, check: Callable[..., object], *arguments: object) -> None:
        try:
            check(*arguments)
        except OperatorError as error:
            self.append(str(error))

    def raise_all(self) -> None:
        if self:
            raise OperatorError("\n".join(dict.fromkeys(self)))


class DiagnosedError(OperatorError):
    """An OperatorError with a code from docs/diagnoses.md."""

    def __init__(self, code: str, message: str, fix: str) -> None:
        super().__init__(f"{code}: {message} {fix}")
        self.code, self.message, self.fix = code, message, fix


def sentence(diagnosis: Diagnosis) -> str:
    return f"{diagnosis.code}: {diagnosis.message} {diagnosis.fix}"


def mixed_versions(name: str, fingerprints: Mapping[str, str]) -> Diagnosis:
    """`fingerprints` are by the schedulers' addresses."""
    cells = listed(f"{one} at {address}" for address, one in sorted(fingerprints.items()))
    return Diagnosis(
        code="fingerprints-differ",
        message=f"Different models are served as {name}: {cells}. A request may get either.",
        fix="To end a rollout, send SIGTERM to the old schedulers. "
        "Otherwise give each model its own --served-model-name.",
    )


def require_range(flag: str, value: float | None, least: int, most: int) -> None:
    if value is not None and not least <= value <= most:
        raise OperatorError(f"{flag} must be from {least} to {most}, not {value}.")
