"""A speculative pass on a GPU: one graph proposes draft tokens, and another verifies them.

The host queues a pass before it knows how many drafts the one before it has accepted. It lays the
pass out as if none were, and the graphs shift each sequence by its true count.
"""

import functools
from collections import defaultdict

import torch

from shardmesh_worker.backends.interface import Choice
from shardmesh_worker.backends.staging import Marker, Staging
from shardmesh_worker.model.inputs import ForwardContext
from shardmesh_worker.model.kv_cache import SequenceSpan
from shardmesh_worker.runner.executor import EagerExecutor
from shardmesh_worker.runner.graphs import Graphs
from shardmesh_worker.runner.outputs import Verified
from shardmesh_worker.runner.sequence import Sequence
from shardmesh_worker.speculation.device_proposers import DeviceProposer, PassInputs

BATCH_SIZES = (1, 2, 4, 8, 16)
_WIDTHS = (2, 4)  # beside the most draft tokens


class DeviceVerifier:
    def __init__(
        self, executor: EagerExecutor, proposer: DeviceProposer, most: int, state_slots: range
    ) -> None:
        """A recurrent model rolls back rejected drafts from `state_slots`."""
        self.proposer = proposer
        self._executor, self._slots, device = executor, state_slots, executor.backend.device
        self._widths: dict[int, list[int]] = {}  # by batch size
        for size in sorted({min(one, executor.limits.sequences) for one in BATCH_SIZES}):
            widest = min(most, executor.limits.draft_rows // size - 1)
            widest = min(widest, len(state_slots) // size) if executor.cache.state else widest
            if widest > 0:
                self._widths[size] = sorted({min(one, widest) for one in (*_WIDTHS, widest)})
        count = max(self._widths, default=1)
        self._key_count = 2 * most + 1  # for this pass, after any count from the one before it
        self._inputs = Staging(
            device,
            sampler_rows=(torch.int64, (count,)),
            starts=(torch.int64, (count,)),
            most_shifts=(torch.int64, (count,)),
            state_slots=(torch.int64, (count, most + 1)),
            keys=(torch.uint64, (count, self._key_count)),
        )
        self._drafts, self._tokens = torch.zeros(
            (2, count, most + 1), dtype=torch.int64, device=device
        )
        self._accepted = torch.zeros(count, dtype=torch.int64, device=device)
        self._graphs: dict[int, tuple[Graphs, Graphs]] = {}  # by width

    def widths(self, sequences: int) -> list[int]:
        """The numbers of draft tokens that so many sequences can have, in ascending order."""
        return next((one for size, one in self._widths.items() if size >= sequences), [])

    def prepare(self, *, captures: bool) -> None:
        first = Graphs(self._executor.backend.device, captures=captures)
        self._graphs = defaultdict(lambda: (first.sibling(), first.sibling()))
        for size, widths in reversed(self._widths.items()):
            for width in reversed(widths):
                spans, choices = self._stage([], size, width, 0)
                steps = (
                    (self.proposer.stage_proposal, self._propose),
                    (self._stage_check, self._verify),
                )
                for graphs, (stage, work) in zip(self._graphs[width], steps, strict=True):
                    # A run shifts what was staged, so each needs its own staging.
                    stage(spans, choices)
                    work(size, width)
                    graphs.capture(size, functools.partial(work, size, width))
                    stage(spans, choices)
                    graphs.replay(size)
                    Marker(self._executor.backend.device).place().wait()

    def launch(self, sequences: list[Sequence], width: int, unknown: int) -> Verified:
        """They have accepted up to `unknown` drafts that their `computed` does not count yet."""
        size = next(size for size in self._widths if size >= len(sequences))
        staged = self._stage(sequences, size, width, unknown)
        proposing, verifying = self._graphs[width]
        self.proposer.stage_proposal(*staged)
        proposing.replay(size)
        self._stage_check(*staged)
        verifying.replay(size)
        return Verified(sequences, width, self._tokens, self._accepted)

    def _stage(
        self, sequences: list[Sequence], size: int, width: int, unknown: int
    ) -> tuple[list[SequenceSpan], list[Choice]]:
        executor, missing, slots = self._executor, size - len(sequences), iter(self._slots)
        spans = []
        for sequence in sequences:
            saves = [(n + 1, next(slots) if executor.cache.state else 0) for n in range(width)]
            spans.append(sequence.span(1, saves))
        spans += [executor.padding_span(1 + width)] * missing
        choices = [one.choice() for one in sequences] + [executor.padding] * missing
        keys = [one.noise_keys(one.computed + 1, unknown + width + 1) for one in sequences]
        keys = [one + [0] * (self._key_count - len(one)) for one in keys]
        # By the count of accepted drafts, the slot that holds the state to go on from.
        slot_lists = [[slot for _, slot in span.state_saves] for span in spans]
        room = self._drafts.shape[1]
        self._inputs.send(
            sampler_rows=[choice.sampler_row for choice in choices],
            starts=[span.start for span in spans],
            most_shifts=[unknown] * len(sequences) + [0] * missing,
            state_slots=[
                saved + [span.state_slot] * (room - len(saved))
                for saved, span in zip(slot_lists, spans, strict=True)
            ],
            keys=keys + [[0] * self._key_count] * missing,
        )
        return spans, choices

    def _stage_check(self, spans: list[SequenceSpan], choices: list[Choice]) -> None:
        self._executor.begin_step(spans, token_by_token=True)
        self._executor.sampler.begin_step(choices)
        self.proposer.stage_review(spans)

    def _pass_inputs(self, size: int, width: int) -> PassInputs:
        rows, starts = self._inputs["sampler_rows"][:size], self._inputs["starts"][:size]
        shifts = self._accepted[:size].minimum(self._inputs["most_shifts"][:size])
        places = shifts[:, None] + torch.arange(width + 1, device=rows.device)
        keys = self._inputs["keys"][:size].view(torch.int64).gather(1, places)
        # Each row of keys is a tensor of its own for Triton, which compiles anew if unaligned.
        aligned = keys.new_empty((width + 1, size + size % 2))[:, :size].copy_(keys.T)
        last_tokens = self._executor.sampler.last_tokens[rows]
        return PassInputs(rows, last_tokens, starts + shifts, shifts, aligned)

    def _propose(self, size: int, width: int) -> None:
        inputs = self._pass_inputs(size, width)
        self._drafts[:size, 0] = inputs.last_tokens
        self._drafts[:size, 1 : width + 1] = self.proposer.propose(inputs, width)

    def _verify(self, size: int, width: int) -> None:
        """A draft token is accepted if it is the very token that is drawn."""
        executor, inputs = self._executor, self._pass_inputs(size, width)
        drafts, tokens = self._drafts[:size, : width + 1], self._tokens[:size, : width + 1]
        executor.cache.shift(inputs.shifts[:, None].expand(drafts.shape).flatten())
        states = executor.model.forward(drafts.flatten(), ForwardContext(executor.cache), None)
        logits = executor.model.logits(states).unflatten(0, drafts.shape)
        # Penalties count the tokens before each, so they are drawn in turn.
        is_kept, accepted = torch.ones_like(inputs.shifts, dtype=torch.bool), self._accepted[:size]
        accepted.zero_()
        for place, keys in enumerate(inputs.keys):
            if place:
                is_kept = is_kept & (tokens[:, place - 1] == drafts[:, place])
                accepted += is_kept
            own = logits[:, place].to(
                torch.float32, memory_format=torch.contiguous_format, copy=True
            )
            tokens[:, place] = executor.draw(own, keys, is_kept)
        if executor.cache.state:
            slots = self._inputs["state_slots"][:size]
            executor.cache.state.copy(slots.gather(1, accepted[:, None])[:, 0], slots[:, -1])
        self.proposer.review(inputs, tokens, states, accepted)
