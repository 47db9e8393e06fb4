"""Requests to embed or to score, and their result. inference.proto documents the fields."""

from array import array
from dataclasses import dataclass
from typing import Literal, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from shardmesh_router.errors import Invalid
from shardmesh_router.validation import Strict

MAX_INPUTS = 2048
MAX_INPUT_TOKENS = 2**22  # of one request
Input = Union[str, "array[int]"]
Operation = Literal["generate", "embed", "score"]


class PoolingOptions(Strict):
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    use_activation: bool | None = None
    add_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**31), lt=2**31)
    cache_salt: str = Field("", max_length=1024)


class EmbedOptions(PoolingOptions):
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None


@dataclass(frozen=True)
class PoolingRequest:
    model: str
    inputs: list[Input]
    options: PoolingOptions
    field: str  # what the client called the inputs
    queries: list[str] | None = None  # to score the inputs against: one for all, or one for each

    def __post_init__(self) -> None:
        if not 0 < len(self.inputs) <= MAX_INPUTS:
            raise Invalid(f"Give from 1 to {MAX_INPUTS} in a request.", self.field)
        if self.queries is not None and len(self.queries) not in (1, len(self.inputs)):
            counts = f"There are {len(self.inputs)} for {len(self.queries)} queries."
            raise Invalid(f"{counts} Give one query for all, or one for each.", self.field)
        if self.options.truncate_prompt_tokens == 0:
            raise Invalid("It must be positive, or -1 for what fits.", "truncate_prompt_tokens")

    @property
    def operation(self) -> Operation:
        return "embed" if self.queries is None else "score"


class Pooled(NamedTuple):
    model: str
    fingerprint: str
    values: NDArray[np.float32]  # an embedding or a score for each input
    token_ids: list[list[int]]  # likewise
    prompt_tokens: int
    cached_tokens: int
