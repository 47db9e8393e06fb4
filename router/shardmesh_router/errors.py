"""Why a request fails, in the terms of both client protocols."""

from grpc import StatusCode


class RequestError(Exception):
    http_status: int
    grpc_status: StatusCode
    kind = "invalid_request_error"

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field


class Invalid(RequestError):
    http_status = 400
    grpc_status = StatusCode.INVALID_ARGUMENT


class UnknownModel(RequestError):
    http_status = 404
    grpc_status = StatusCode.NOT_FOUND


class Overloaded(RequestError):
    http_status = 429
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    kind = "rate_limit_error"


class Unavailable(RequestError):
    http_status = 503
    grpc_status = StatusCode.UNAVAILABLE
    kind = "server_error"
