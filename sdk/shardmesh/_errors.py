"""The SDK's exceptions, and their translation from gRPC's."""

import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from shardmesh._types import Diagnosis
from shardmesh_common.errors import DIAGNOSIS_METADATA_KEY, FIELD_METADATA_KEY, RETRY_METADATA_KEY
from shardmesh_protos.v1 import inference_pb2 as pb


class ShardmeshError(Exception):
    """A call failed. The message says why."""


class InvalidRequestError(ShardmeshError, ValueError):
    """The request was refused as it stands. `field` names the part at fault, if one is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class UnavailableError(ShardmeshError):
    """The router cannot be reached, or the mesh behind it is not serving."""

    diagnosis: Diagnosis | None = None
    """The first fault that the scheduler has found, if it has found one."""


class AuthenticationError(ShardmeshError):
    """The API key is missing or wrong."""


class OverloadedError(ShardmeshError):
    """The queue is full. The same request may succeed later."""

    retry_after: float = 0
    """The seconds to wait, if the router has said."""


class DeadlineExceededError(ShardmeshError, TimeoutError):
    """The call's `timeout` passed. The mesh has stopped working on it."""


@contextlib.contextmanager
def translated_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _translate(error, address) from None


def _translate(error: Any, address: str) -> ShardmeshError:
    message, metadata = error.details(), dict(iter(error.trailing_metadata() or ()))
    match error.code():
        case grpc.StatusCode.INVALID_ARGUMENT | grpc.StatusCode.NOT_FOUND:
            return InvalidRequestError(message, metadata.get(FIELD_METADATA_KEY))
        case grpc.StatusCode.FAILED_PRECONDITION | grpc.StatusCode.PERMISSION_DENIED:
            return InvalidRequestError(message)
        case grpc.StatusCode.RESOURCE_EXHAUSTED if "larger than max" in message:
            return InvalidRequestError(f"The request is too large: {message}")
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            overloaded = OverloadedError(message)
            overloaded.retry_after = float(metadata.get(RETRY_METADATA_KEY, 0)) / 1000
            return overloaded
        case grpc.StatusCode.UNAVAILABLE:
            unavailable = UnavailableError(f"{address} is not serving: {message}")
            if found := metadata.get(DIAGNOSIS_METADATA_KEY):
                one = pb.Diagnosis.FromString(found)
                unavailable.diagnosis = Diagnosis(
                    code=one.code, hosts=list(one.hosts), message=one.message, fix=one.fix
                )
            return unavailable
        case grpc.StatusCode.UNAUTHENTICATED if "mesh token" not in message:
            return AuthenticationError(f"{address}: {message}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceededError(f"{address} did not finish within the call's timeout.")
        case grpc.StatusCode.UNIMPLEMENTED | grpc.StatusCode.UNAUTHENTICATED:
            return ShardmeshError(f"{address} is not a router. Use the router's --grpc-port.")
        case code:
            return ShardmeshError(f"{code.name}: {message}")
