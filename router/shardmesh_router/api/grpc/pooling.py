"""Between the public messages for embedding and scoring and the router's own types."""

from shardmesh_protos.v1 import inference_pb2 as pb
from shardmesh_router.api.grpc.messages import ids_of, parsed, set_fields
from shardmesh_router.pooling import (
    MAX_INPUTS,
    EmbedOptions,
    Input,
    Pooled,
    PoolingOptions,
    PoolingRequest,
)
from shardmesh_router.validation import Json, validate


def embed_request(data: bytes) -> PoolingRequest:
    request = parsed(pb.EmbedRequest, data)
    own = {k: v for k, v in set_fields(request).items() if k in ("dimensions", "prompt_name")}
    options = validate(EmbedOptions, set_fields(request.options) | own)
    inputs: list[Input] = [
        one.text if one.HasField("text") else ids_of(one.token_ids.ids, "input")
        for one in request.input[: MAX_INPUTS + 1]
    ]
    return PoolingRequest(request.model, inputs, options, "input")


def score_request(data: bytes) -> PoolingRequest:
    request = parsed(pb.ScoreRequest, data)
    options = validate(PoolingOptions, set_fields(request.options))
    documents, queries = request.documents[: MAX_INPUTS + 1], request.queries[: MAX_INPUTS + 1]
    return PoolingRequest(request.model, list[Input](documents), options, "documents", [*queries])


def embed_response(id: str, result: Pooled) -> pb.EmbedResponse:
    response = pb.EmbedResponse(**_head(id, result))
    for values, token_ids in zip(result.values, result.token_ids, strict=True):
        response.embeddings.add(values=values.tolist(), prompt_token_ids=token_ids)
    return response


def score_response(id: str, result: Pooled) -> pb.ScoreResponse:
    response = pb.ScoreResponse(**_head(id, result))
    for score, token_ids in zip(result.values.tolist(), result.token_ids, strict=True):
        response.scores.add(score=score, prompt_token_ids=token_ids)
    return response


def _head(id: str, result: Pooled) -> Json:
    usage = pb.Usage(prompt_tokens=result.prompt_tokens, cached_tokens=result.cached_tokens)
    return {
        "id": id,
        "model": result.model,
        "usage": usage,
        "system_fingerprint": result.fingerprint,
    }
