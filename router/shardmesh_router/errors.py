"""Why a request fails, in the terms of both client protocols."""

from grpc import StatusCode

from shardmesh_protos.v1.inference_pb2 import Diagnosis


class RequestError(Exception):
    http_status: int
    grpc_status: StatusCode
    kind = "invalid_request_error"
    code = ""
    retry_seconds = 0
    diagnosis: Diagnosis | None = None

    def __init__(self, message: str, field: str | None = None, detail: str = "") -> None:
        """`detail` may quote the client, so only the client sees it."""
        super().__init__(" ".join(filter(None, [field and f"{field}:", message, detail])))
        self.field, self.reason, self._detail = field, message, detail

    def rename_field(self, field: str) -> None:
        RequestError.__init__(self, self.reason, field, self._detail)


class Invalid(RequestError):
    http_status = 400
    grpc_status = StatusCode.INVALID_ARGUMENT


class TooLong(Invalid):
    """For one context. Another version of the model may have a longer one."""


class ContextOverflow(TooLong):
    """In OpenAI's words, on which agents compact their history."""

    code = "context_length_exceeded"

    def __init__(self, context: int, prompt: int, answer: int, field: str, note: str = "") -> None:
        self.context, self.prompt_tokens = context, prompt
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, you requested "
            f"{prompt + answer} tokens ({prompt} in the messages, {answer} in the completion). "
            f"Please reduce the length of the messages or completion.{note}",
            field,
        )


class InputTooLong(TooLong):
    code = "context_length_exceeded"

    def __init__(self, limit: int, tokens: int, field: str) -> None:
        count = f"over {2 * limit}" if tokens > 2 * limit else tokens  # the rest was not read
        super().__init__(
            f"This model's maximum context length is {limit} tokens, and this input has {count}. "
            "Shorten it, or set truncate_prompt_tokens to -1.",
            field,
        )


class Unauthenticated(RequestError):
    http_status = 401
    grpc_status = StatusCode.UNAUTHENTICATED
    code = "invalid_api_key"


class UnknownModel(RequestError):
    http_status = 404
    grpc_status = StatusCode.NOT_FOUND
    code = "model_not_found"


class CrashesRanks(RequestError):
    """Its status is one that clients do not retry."""

    http_status = 422
    grpc_status = StatusCode.FAILED_PRECONDITION
    code = "request_crashes_ranks"


class NotFinite(RequestError):
    http_status = 500
    grpc_status = StatusCode.INTERNAL
    kind = "server_error"


class TurnedOff(RequestError):
    http_status = 403
    grpc_status = StatusCode.PERMISSION_DENIED


class Overloaded(RequestError):
    http_status = 429
    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    kind = "rate_limit_error"
    retry_seconds = 1


class Unavailable(RequestError):
    http_status = 503
    grpc_status = StatusCode.UNAVAILABLE
    kind = "server_error"


class Superseded(Unavailable):
    """The version that a request was prepared for is gone, but another could serve it."""
