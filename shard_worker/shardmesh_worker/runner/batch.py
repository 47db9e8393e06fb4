"""What an executor computes in one forward pass."""

from array import array
from dataclasses import dataclass, field

from shardmesh_worker.model.inputs import MultimodalInputs
from shardmesh_worker.model.kv_cache import SequenceSpan


@dataclass(slots=True)
class Batch:
    spans: list[SequenceSpan] = field(default_factory=list)
    token_ids: "array[int]" = field(default_factory=lambda: array("q"))
    # The rows that decode, and the sampler row that holds the token of each. On a GPU, the host
    # does not know that token yet.
    decode_rows: list[int] = field(default_factory=list)
    sampler_rows: list[int] = field(default_factory=list)
    # The rows whose logits are needed, in the order in which they are returned.
    scored_rows: list[int] = field(default_factory=list)
    sampled_rows: list[int] = field(default_factory=list)
    wants_all_states: bool = False  # and not only those rows'
    images: MultimodalInputs = field(default_factory=MultimodalInputs)

    def add_prefill(
        self, span: SequenceSpan, token_ids: "array[int]", scored: int, samples: bool
    ) -> None:
        """`scored` counts its first rows that score a prompt."""
        self.scored_rows += range(len(self.token_ids), len(self.token_ids) + scored)
        self.spans.append(span)
        self.token_ids += token_ids
        if samples:
            self.sampled_rows.append(len(self.token_ids) - 1)

    def add_decode(self, span: SequenceSpan, sampler_row: int, drafts: list[int]) -> None:
        row = len(self.token_ids)
        self.spans.append(span)
        self.token_ids.extend([0, *drafts])
        self.decode_rows.append(row)
        self.sampler_rows.append(sampler_row)
        self.sampled_rows += range(row, row + span.length)

    def add_decodes(self, spans: list[SequenceSpan], sampler_rows: list[int]) -> None:
        """Without drafts."""
        rows = range(len(self.token_ids), len(self.token_ids) + len(spans))
        self.spans += spans
        self.token_ids += array("q", [0]) * len(spans)
        self.decode_rows += rows
        self.sampler_rows += sampler_rows
        self.sampled_rows += rows
