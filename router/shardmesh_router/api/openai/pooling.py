"""The bodies and replies of OpenAI's embeddings, and of vLLM's score and rerank routes."""

import base64
import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator

from shardmesh_router.api.http.json_writer import Large
from shardmesh_router.api.openai.bodies import RequestId, prompts_of
from shardmesh_router.errors import Invalid
from shardmesh_router.pooling import (
    MAX_INPUTS,
    EmbedOptions,
    Input,
    Pooled,
    PoolingOptions,
    PoolingRequest,
)
from shardmesh_router.validation import Json


def _texts(given: object) -> object:
    """One text or several. Cohere's and Jina's clients may wrap each in an object."""
    if not isinstance(given, list):
        return [given]
    some = given[: MAX_INPUTS + 1]
    return [one["text"] if isinstance(one, dict) and [*one] == ["text"] else one for one in some]


Texts = Annotated[
    list[str],
    Field(fail_fast=True),
    BeforeValidator(_texts, json_schema_input_type=str | list[str]),
]


class PoolingBody(PoolingOptions):
    id_prefix: ClassVar[str]
    # vLLM's earlier names.
    renamed: ClassVar[dict[str, str]] = dict.fromkeys(("normalize", "activation"), "use_activation")
    model: str = ""
    request_id: RequestId = ""

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, data: Any) -> Any:
        if not isinstance(data, dict) or cls.renamed.keys().isdisjoint(data):
            return data
        return {cls.renamed.get(key, key): one for key, one in data.items() if one is not None}

    @abstractmethod
    def request(self) -> PoolingRequest: ...

    @abstractmethod
    def reply(self, id: str, result: Pooled) -> Json: ...


class EmbeddingsBody(PoolingBody, EmbedOptions):
    id_prefix = "embd"
    neutral: ClassVar = {"embed_dtype": ["float32"], "endianness": ["native", "little"]}
    input: list[Any]
    encoding_format: Literal["float", "base64"] = "float"

    @field_validator(
        "input", mode="plain", json_schema_input_type=str | list[int] | list[str] | list[list[int]]
    )
    @classmethod
    def _as_list(cls, given: object) -> object:
        return prompts_of(given, MAX_INPUTS)

    def request(self) -> PoolingRequest:
        return PoolingRequest(self.model, self.input, self, "input")

    def reply(self, id: str, result: Pooled) -> Json:
        def item(index: int) -> Json:
            row = result.values[index]
            if self.encoding_format == "float":
                return {"index": index, "object": "embedding", "embedding": row.tolist()}
            text = base64.b64encode(row.astype("<f4").tobytes()).decode()
            return {"index": index, "object": "embedding", "embedding": text}

        return _listed(id, result) | {"data": Large(map(item, range(len(result.values))))}


class ScoreBody(PoolingBody):
    id_prefix = "score"
    text_1: Texts | None = None
    text_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    renamed: ClassVar = PoolingBody.renamed | {"data_1": "text_1", "data_2": "text_2"}

    def request(self) -> PoolingRequest:
        field = "text_2" if self.documents is None else "documents"
        first = [one for one in (self.text_1, self.queries) if one is not None]
        second = [one for one in (self.text_2, self.documents) if one is not None]
        if len(first) != 1 or len(second) != 1:
            raise Invalid("Give either text_1 and text_2, or queries and documents.", "body")
        return PoolingRequest(self.model, list[Input](second[0]), self, field, first[0])

    def reply(self, id: str, result: Pooled) -> Json:
        scores = enumerate(result.values.tolist())
        data = [{"index": index, "object": "score", "score": score} for index, score in scores]
        return _listed(id, result) | {"data": data}


class RerankBody(PoolingBody):
    id_prefix = "rerank"
    query: str
    documents: Texts
    top_n: int = Field(0, ge=0)
    return_documents: bool = True

    def request(self) -> PoolingRequest:
        documents = list[Input](self.documents)
        return PoolingRequest(self.model, documents, self, "documents", [self.query])

    def reply(self, id: str, result: Pooled) -> Json:
        results = []
        for index in np.argsort(-result.values, kind="stable")[: self.top_n or None].tolist():
            document = (
                {"document": {"text": self.documents[index]}} if self.return_documents else {}
            )
            score = float(result.values[index])
            results.append({"index": index, **document, "relevance_score": score})
        return _head(id, result) | {"results": results}


def _head(id: str, result: Pooled) -> Json:
    usage = {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens}
    about = {"id": id, "model": result.model, "system_fingerprint": result.fingerprint}
    return about | {"usage": usage}


def _listed(id: str, result: Pooled) -> Json:
    return _head(id, result) | {"object": "list", "created": int(time.time())}
