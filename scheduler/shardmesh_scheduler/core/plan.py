"""What the planner works within, and what it gives."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shardmesh_models.kv_layout import KvLayout
from shardmesh_scheduler.core.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    kv_blocks: int
    sequences: int
    step_tokens: int
    prefix_caching: bool = True
    stages: int = 1
    draft_tokens: int = 0  # for a sequence in a pass, each of which may become a further token
    passes: int = 1  # in a step
    step_seconds: float = 0.05  # that several passes may take together
    # On CPU a full step takes so long that one more, queued behind it, only delays new requests.
    queues_behind_full_step: bool = True
    kv_layout: KvLayout = field(default_factory=KvLayout)
    chunks_prompts: bool = True  # an encoder takes each in one step
    adapter_slots: int = 0
    state_slots: int = 0  # none for a model without recurrent layers


class Chunk(NamedTuple):
    sequence: Sequence
    length: int
    new_blocks: list[int]
    samples: bool


@dataclass
class Plan:
    released_ids: list[int] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    passes: int = 1
