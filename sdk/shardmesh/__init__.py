"""The Shardmesh SDK. Only the names listed here are public."""

from shardmesh._async_client import AsyncClient
from shardmesh._client import Client
from shardmesh._errors import (
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    ShardmeshError,
    UnavailableError,
)
from shardmesh._types import (
    Choice,
    Chunk,
    Completion,
    Logprob,
    ModelInfo,
    SamplingParams,
    TokenLogprobs,
    Usage,
)

__all__ = [
    "AsyncClient",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "InvalidRequestError",
    "Logprob",
    "ModelInfo",
    "OverloadedError",
    "SamplingParams",
    "ShardmeshError",
    "TokenLogprobs",
    "UnavailableError",
    "Usage",
]
