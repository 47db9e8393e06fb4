"""The adapters of each model, as the router knows them from its cells and its clients.

A scheduler keeps nothing on disk. So routers remember each load and unload, and repeat it to any
cell that lacks it: one that has restarted, has joined later, or was out of reach.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from shardmesh_common.adapter_entries import is_news, record
from shardmesh_common.tasks import Signal, wait_up_to
from shardmesh_common.telemetry.history import log_event
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry
from shardmesh_router.errors import RequestError
from shardmesh_router.routing.scheduler_link import SchedulerLink

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 10
_Change = tuple[SchedulerLink, str, int]  # with the adapter's name and the stamp


class KnownAdapters:
    def __init__(self, links: Collection[SchedulerLink]) -> None:
        """`links` is a live view."""
        self._links = links
        self._changes: dict[str, dict[str, AdapterEntry]] = defaultdict(dict)  # by model
        self._served: dict[str, dict[str, AdapterEntry]] = {}  # likewise
        self._failures: dict[_Change, str] = {}
        self._changed = Signal()

    def of(self, model: str) -> dict[str, AdapterEntry]:
        """By name. Those of flags belong to their cells, and the others to the whole model."""
        return self._served.get(model, {})

    def is_current(self, link: SchedulerLink, name: str) -> bool:
        own, latest = link.adapters.get(name), self._changes[link.version.name].get(name)
        return bool(own and own.digest and own.digest == (latest or own).digest)

    def failure(self, links: Iterable[SchedulerLink], name: str) -> str:
        places = {(link, name) for link in links}
        return next((why for change, why in self._failures.items() if change[:2] in places), "")

    def next_stamp(self, model: str, name: str) -> int:
        latest = self._changes[model].get(name)
        return max(time.time_ns(), latest.stamp + 1 if latest else 0)

    def note(self, model: str, entry: AdapterEntry) -> None:
        record(self._changes[model], entry)
        self.review()

    def review(self) -> None:
        served: dict[str, dict[str, AdapterEntry]] = {}
        for link in sorted(self._links, key=lambda one: one.is_open):
            own = served.setdefault(link.version.name, {})
            for entry in link.adapters.values():
                record(self._changes[link.version.name], entry)
                own[entry.name] = entry
        self._served = {
            model: {k: v for k, v in sorted((own | self._changes[model]).items()) if v.location}
            for model, own in served.items()
        }
        self._changed.fire()

    async def keep_cells_current(self) -> None:
        tasks: dict[_Change, asyncio.Task[None]] = {}

        def start_missing() -> bool:
            missing = {(link, one.name, one.stamp): one for link, one in self._missing()}
            for change in tasks.keys() - missing.keys():
                tasks.pop(change).cancel()
                self._failures.pop(change, None)
            for change in missing.keys() - tasks.keys():
                tasks[change] = asyncio.create_task(self._repeat(change, missing[change]))
            return False

        try:
            while True:  # a cell can also leave without a word
                await wait_up_to(_RETRY_SECONDS, self._changed.until(start_missing))
        finally:
            for task in tasks.values():
                task.cancel()

    def _missing(self) -> Iterable[tuple[SchedulerLink, AdapterEntry]]:
        for link in filter(lambda one: one.changes_adapters, self._links):
            changes = self._changes[link.version.name].values()
            yield from ((link, one) for one in changes if is_news(link.adapters, one))

    async def _repeat(self, change: _Change, entry: AdapterEntry) -> None:
        """Until the cell reports it."""
        link = change[0]
        while True:
            try:
                await link.change_adapter(entry)
            except RequestError as error:
                why = f"The cell at {link.address} cannot load {entry.name}. {error}"
                if why != self._failures.get(change):
                    log_event(_log, logging.WARNING, why)
                self._failures[change] = why
            await asyncio.sleep(_RETRY_SECONDS)
