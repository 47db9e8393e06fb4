"""The Shardmesh SDK. Only the names listed here are public."""

from shardmesh._async_client import AsyncClient
from shardmesh._client import Client
from shardmesh._errors import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidRequestError,
    OverloadedError,
    ShardmeshError,
    UnavailableError,
)
from shardmesh._llm import LLM
from shardmesh._outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from shardmesh._params import (
    LoRARequest,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)
from shardmesh._ray_data import RayPredictor
from shardmesh._types import (
    Choice,
    Chunk,
    Completion,
    Diagnosis,
    Embeddings,
    Logprob,
    ModelInfo,
    Scores,
    TokenLogprobs,
    ToolCall,
    Usage,
)

__all__ = [
    "LLM",
    "AsyncClient",
    "AuthenticationError",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "CompletionOutput",
    "DeadlineExceededError",
    "Diagnosis",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "Embeddings",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "ModelInfo",
    "OverloadedError",
    "PoolingParams",
    "RayPredictor",
    "RequestMetrics",
    "RequestOutput",
    "SamplingParams",
    "Scores",
    "ScoringOutput",
    "ScoringRequestOutput",
    "ShardmeshError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokenLogprobs",
    "TokensPrompt",
    "ToolCall",
    "UnavailableError",
    "Usage",
]
