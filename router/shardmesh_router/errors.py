"""Why a request fails, in the terms of both client protocols."""

from grpc import StatusCode

from shardmesh_protos.v1.inference_pb2 import Diagnosis


class RequestError(Exception):
    http_status: int
    grpc_status: StatusCode
    kind = "invalid_request_error"
    code = ""
    diagnosis: Diagnosis | None = None

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field


class Invalid(RequestError):
    http_status = 400
    grpc_status = StatusCode.INVALID_ARGUMENT


class Unauthenticated(RequestError):
    http_status = 401
    grpc_status = StatusCode.UNAUTHENTICATED
    code = "invalid_api_key"


class UnknownModel(RequestError):
    http_status = 404
    grpc_status = StatusCode.NOT_FOUND
    code = "model_not_found"


class Overloaded(RequestError):
    http_status = 429
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    kind = "rate_limit_error"


class Unavailable(RequestError):
    http_status = 503
    grpc_status = StatusCode.UNAVAILABLE
    kind = "server_error"
