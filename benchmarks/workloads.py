"""The four workloads. Clients arrive together, decode greedily, and ignore end of text."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    shared: int  # prompt tokens that all clients have in common
    own: int  # prompt tokens after those
    output: int
    target: float  # share of the ceiling

    @property
    def counted_tokens(self) -> int:
        """Generated tokens, or prompt tokens where the workload is all prompt."""
        return self.clients * (self.output if self.output > 1 else self.own)

    def fresh_prompts(self, vocab_size: int) -> list[list[int]]:
        """New each time, so that no run is served from an earlier run's cache."""
        ids = range(vocab_size)
        shared = random.choices(ids, k=self.shared)
        return [shared + random.choices(ids, k=self.own) for _ in range(self.clients)]


WORKLOADS = [
    Workload("single", clients=1, shared=0, own=32, output=128, target=0.55),
    Workload("prefill", clients=1, shared=0, own=1024, output=1, target=0.60),
    Workload("batch", clients=16, shared=0, own=128, output=64, target=0.60),
    Workload("prefix", clients=8, shared=512, own=32, output=32, target=0.55),
]
