"""The adapters that a cell serves. The scheduler holds them whole, so ranks need no files."""

import asyncio
import logging
import time
from collections.abc import Iterable

from shardmesh_common.adapter_entries import is_news, record
from shardmesh_common.tasks import in_background
from shardmesh_common.telemetry.history import log_event
from shardmesh_common.wording import size
from shardmesh_models.checkpoints.adapters import Adapter
from shardmesh_models.errors import ModelError
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry
from shardmesh_scheduler.adapters.flags import items_of
from shardmesh_scheduler.adapters.sources import NamedAdapter, allowed_location, fetch
from shardmesh_scheduler.served_model import ServedModel

_log = logging.getLogger(__name__)
MAX_ADAPTERS, MAX_BYTES = 1024, 16 * 2**30
# An unloaded adapter stays so long after its last use, for answers that are paused or recovering.
_KEEP_SECONDS = 300
_READS_AT_ONCE = 4


class AdapterStore:
    def __init__(self, model: ServedModel) -> None:
        self.entries = {one.entry.name: one.entry for one in model.adapters}
        self.contents = {one.content.digest: one.content for one in model.adapters}
        self._model = model
        self._unloaded_at: dict[str, float] = {}  # or its last use since then, by digest
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)

    async def change(self, asked: AdapterEntry) -> AdapterEntry:
        """Raises ModelError, and then leaves all as it was."""
        if not self._model.card.changes_adapters:
            raise ModelError("This cell's scheduler has no --allowed-lora-sources.")
        if asked.location and is_news(self.entries, asked):
            async with self._reading:
                asked, content = await in_background(lambda: self._fetch(asked))
            self._make_room(content)
            self.contents.setdefault(content.digest, content)
        if is_news(self.entries, asked):
            news = f"loaded from {asked.location}" if asked.location else "unloaded"
            log_event(_log, logging.INFO, f"The adapter {asked.name} is {news}")
        record(self.entries, asked)
        unloaded = self.contents.keys() - {one.digest for one in self.entries.values()}
        self._unloaded_at = {one: self._unloaded_at.get(one, time.monotonic()) for one in unloaded}
        return self.entries.get(asked.name, asked)

    def expire(self, in_use: Iterable[str]) -> bool:
        """Returns whether any unloaded adapter has been dropped."""
        if not (times := self._unloaded_at):
            return False
        times |= dict.fromkeys(times.keys() & {*in_use}, now := time.monotonic())
        expired = [digest for digest, at in times.items() if now - at > _KEEP_SECONDS]
        for digest in expired:
            del times[digest], self.contents[digest]
        return bool(expired)

    def _fetch(self, asked: AdapterEntry) -> NamedAdapter:
        model, allowed = self._model, AdapterEntry()
        assert model.architecture
        allowed.CopyFrom(asked)
        sources = [*map(str, items_of(model.settings.allowed_lora_sources))]
        try:
            allowed.location = allowed_location(asked.location, sources)
            return fetch(allowed, model.architecture, model.settings.lora_limits())
        except (OSError, RuntimeError) as error:  # the latter: ~user has no home
            raise ModelError(f"It cannot be read: {error}.") from None

    def _make_room(self, new: Adapter) -> None:
        """Unloaded adapters give way first, the longest unused of them first."""
        loaded = {d: one for d, one in self.contents.items() if d not in self._unloaded_at}
        loaded[new.digest] = new
        if not _fit(loaded):
            raise ModelError(
                f"A cell holds at most {MAX_ADAPTERS} adapters, of {size(MAX_BYTES)} together. "
                "Unload some."
            )
        for digest in sorted(self._unloaded_at, key=self._unloaded_at.__getitem__):
            if not _fit(self.contents | loaded):
                del self._unloaded_at[digest], self.contents[digest]


def _fit(adapters: dict[str, Adapter]) -> bool:
    total = sum(one.nbytes for one in adapters.values())
    return len(adapters) <= MAX_ADAPTERS and total <= MAX_BYTES
