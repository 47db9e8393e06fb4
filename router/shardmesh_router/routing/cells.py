"""The cells that a router spreads over: which there are, and which of them gets an answer."""

import asyncio
import gc
from collections.abc import Sequence

from shardmesh_common.network.addresses import Address, expanded
from shardmesh_common.shares import MAX_BONUS_TOKENS, prefix_bonus
from shardmesh_common.tasks import Signal, in_background
from shardmesh_protos.v1.dispatch_pb2 import ModelCard, Submission
from shardmesh_router.bounded_cache import BoundedCache
from shardmesh_router.processing.model import Model
from shardmesh_router.processing.tokenizer import auto_tokenizer
from shardmesh_router.routing.catalog import Catalog
from shardmesh_router.routing.scheduler_link import SchedulerLink, Version

_RESOLVE_EVERY_SECONDS = 5
_PREFIX_LENGTHS = (MAX_BONUS_TOKENS, 256, 128, 64, 32)
_REMEMBERED_PREFIXES = 2**15


class Cells:
    def __init__(self, addresses: Sequence[Address], token: str) -> None:
        self.changed = Signal()
        self._addresses = addresses
        self._token = token
        self._links: dict[Address, SchedulerLink] = {}
        self.catalog = Catalog(self._links.values())
        self._loading = asyncio.Lock()
        self._last_sent = BoundedCache[int, SchedulerLink](_REMEMBERED_PREFIXES)  # by prefix hash

    async def run(self) -> None:
        await in_background(auto_tokenizer)
        gc.freeze()  # or a full collection would pause all streams to walk what was imported
        tasks: dict[Address, asyncio.Task[None]] = {}
        try:
            while True:
                wanted = await in_background(lambda: {*expanded(self._addresses)})
                for address in wanted - tasks.keys():
                    link = SchedulerLink(address, self._token, self._model_of, self._review)
                    self._links[address], tasks[address] = link, asyncio.create_task(link.run())
                # A cell that has left its name stays for as long as it answers. A name that has
                # come to stand for several cells goes once they answer, or one would count twice.
                all_answer = all(self._links[address].model for address in wanted)
                for address in tasks.keys() - wanted:
                    is_twin = all_answer and address in self._addresses
                    if is_twin or not self._links[address].is_connected:
                        tasks.pop(address).cancel()
                        del self._links[address]
                ended, _ = await asyncio.wait(
                    tasks.values(), timeout=_RESOLVE_EVERY_SECONDS, return_when="FIRST_COMPLETED"
                )
                for task in ended:
                    task.result()  # only the first start under `serve` gives up
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    @property
    def links(self) -> list[SchedulerLink]:
        return [self._links[address] for address in sorted(self._links)]

    def fitting(
        self, version: Version, submission: Submission, *, draining: bool = False, length: int = 0
    ) -> list[SchedulerLink]:
        """The cells that could compute it now, either of those that drain or of the others.

        With a `length`, they need room only for so many of its tokens.
        """
        needed = length or len(submission.token_ids) + submission.max_tokens - 1
        return [
            link
            for link in self._links.values()
            if (link.is_finishing if draining else link.is_open)
            and link.version == version
            and link.readiness.max_model_len >= needed
            and link.has_adapter(submission.adapter)
        ]

    def choose(
        self, links: list[SchedulerLink], submission: Submission, *, by_prefix: bool
    ) -> SchedulerLink:
        """The least loaded, with a bonus for the one that last got the same prefix."""
        if len(links) == 1 or not by_prefix:
            return min(links, key=lambda link: link.load)
        start = tuple(submission.token_ids[: _PREFIX_LENGTHS[0]])
        salt = submission.cache_salt, submission.adapter
        keys = {n: hash((salt, start[:n])) for n in _PREFIX_LENGTHS if n <= len(start)}
        held = {self._last_sent.get(key): n for n, key in reversed(keys.items())}
        best = min(links, key=lambda link: link.load - prefix_bonus(held.get(link, 0)))
        for key in keys.values():
            self._last_sent.put(key, best)
        return best

    async def _model_of(self, card: ModelCard) -> Model:
        """Cells with the same ModelCard share one tokenizer."""
        async with self._loading:
            known = (link.model for link in self._links.values() if link.model)
            same = next((model for model in known if model.card == card), None)
            return same or await in_background(lambda: Model(card))

    def _review(self) -> None:
        self.catalog.review()
        self.changed.fire()
