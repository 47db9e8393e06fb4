"""The models that a router's cells serve, by name, and why one cannot be served."""

import hashlib
import logging
import time
from collections.abc import Collection
from typing import NamedTuple

from shardmesh_common.errors import mixed_versions, sentence
from shardmesh_common.telemetry.history import log_event
from shardmesh_common.wording import listed
from shardmesh_protos.v1.dispatch_pb2 import AdapterEntry
from shardmesh_protos.v1.inference_pb2 import Diagnosis
from shardmesh_router.errors import Invalid, Unavailable, UnknownModel
from shardmesh_router.pooling import Operation
from shardmesh_router.processing.model import Model
from shardmesh_router.routing.adapters import KnownAdapters
from shardmesh_router.routing.scheduler_link import SchedulerLink, Version

_log = logging.getLogger(__name__)
# New requests wait this far into an outage, so that a restart fails none. Later ones get its cause.
RESTART_SECONDS = 30
_ROUTES = {
    "generate": "generates text. It answers at /v1/chat/completions, /v1/completions, "
    "/v1/responses and /v1/messages, and to Generate",
    "embed": "is an embedding model. It answers at /v1/embeddings, /v1/rerank and /v1/score, and "
    "to Embed and Score",
    "score": "is a reranker. It answers at /v1/rerank and /v1/score, and to Score",
}
_MAX_LISTED = 20


class Served(NamedTuple):
    """What a request's `model` stands for."""

    model: Model
    adapter: str = ""  # its name

    @property
    def name(self) -> str:
        """The one that replies have."""
        return self.adapter or self.model.card.name


class Target(NamedTuple):
    """What a request is prepared for."""

    model: Model
    version: Version
    context: int
    adapter: AdapterEntry = AdapterEntry()

    @property
    def name(self) -> str:
        return self.adapter.name or self.version.name

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.version, self.adapter)


def _fingerprint(version: Version, adapter: AdapterEntry) -> str:
    if not adapter.digest:
        return version.fingerprint
    both = f"{version.fingerprint} {adapter.digest}"
    return "fp_" + hashlib.sha256(both.encode()).hexdigest()[:16]


class Catalog:
    def __init__(self, links: Collection[SchedulerLink]) -> None:
        """`links` is a live view."""
        self._links = links
        self.adapters = KnownAdapters(links)
        self._serving: set[str] = set()
        self._lost_at: dict[str, float] = {}  # when a name that was served last stopped being so
        self._progress: dict[SchedulerLink, int] = {}
        self._progress_at: dict[str, float] = {}  # of a group that forms for such a name
        self._lengths: dict[str, int] = {}
        self._mixed: list[Diagnosis] = []

    @property
    def is_ready(self) -> bool:
        return any(link.is_open for link in self._links)

    def models(self, *, retired: bool = False) -> list[Model]:
        """One for each name: that of the least loaded cell that serves, if one does.

        With `retired`, also those whose schedulers were stopped so lately that they may come back.
        """
        recent = time.monotonic() - RESTART_SECONDS
        links = sorted(self._links, key=lambda one: (one.is_open, -one.load))
        found = {
            link.model.card.name: link.model
            for link in links
            if link.model and (not link.is_retired or (retired and link.retired_at > recent))
        }
        return [found[name] for name in sorted(found) if name in self._lengths]

    def model(self, name: str) -> Model:
        return self.find(name).model

    def find(self, name: str, operation: Operation | None = None) -> Served:
        """Without a name, the one model that is made for the operation, or else can do it."""
        if not (models := ([] if name else self.models()) or self.models(retired=True)):
            raise self.unavailable()
        if name:
            served = self._named(name, models)
        else:
            able = [one for one in models if one.can(operation or "generate")]
            found = [one for one in able if one.task == operation] or able or models
            if len(found) > 1:
                raise Invalid(f"This server has {self._names(models)}. Name one.", "model")
            served = Served(found[0], found[0].card.own_adapter.name)
        if operation and not served.model.can(operation):
            raise Invalid(f"{served.name} {_ROUTES[served.model.task]} over gRPC.", "model")
        return served

    def max_model_len(self, model: Model) -> int:
        return self._lengths[model.card.name]

    def fingerprints(self, name: str, adapter: str = "") -> list[str]:
        """Those that a new request may get."""
        return sorted({_target(link, adapter).fingerprint for link in self._open(name, adapter)})

    def targets(self, served: Served) -> list[Target]:
        """The version of the least loaded cell, and then one with a longer context, if any."""
        name, adapter = served.model.card.name, served.adapter
        if not (links := self._open(name, adapter)):
            model, entry = self.find(served.name).model, self.adapters.of(name).get(adapter)
            version = next(link.version for link in self._links if link.model is model)
            return [Target(model, version, self._lengths[name], entry or AdapterEntry())]
        idlest = min(links, key=lambda link: link.load).version
        links.sort(key=lambda one: (one.readiness.max_model_len, one.version == idlest))
        first = [link for link in links if link.version == idlest][-1]
        return [_target(link, adapter) for link in dict.fromkeys([first, links[-1]])]

    def can_start(self, name: str, length: int, adapter: str = "") -> bool:
        """Whether a cell of any version would take a new request of this length."""
        return any(link.readiness.max_model_len >= length for link in self._open(name, adapter))

    def start_timeout(self, name: str, recovery_seconds: float) -> float:
        """How long a new request may wait for a cell."""
        seconds = min(recovery_seconds, RESTART_SECONDS)
        if name not in self._serving:
            return max(0, seconds - time.monotonic() + self._lost_at.get(name, float("-inf")))
        # A scheduler that restarts in place can only do so once it has drained.
        drains = (link.readiness.drain_seconds for link in self._links if link.version.name == name)
        return min(recovery_seconds, seconds + max(drains, default=0))

    def progress_at(self, name: str) -> float:
        return self._progress_at.get(name, float("-inf"))

    def unavailable(
        self, version: Version | None = None, adapter: AdapterEntry | None = None
    ) -> Unavailable:
        if not self._links:
            return Unavailable("The router is starting. Try again shortly.")
        serving = [link for link in self._links if link.is_open and link.version == version]
        if serving and adapter and not any(link.has_adapter(adapter.digest) for link in serving):
            why = self.adapters.failure(serving, adapter.name) or "Send the request again."
            return Unavailable(f"No serving cell has this version of {adapter.name}. {why}")
        others = self.fingerprints(version.name) if version else []
        if version and others and version.fingerprint not in ("", *others):
            return Unavailable(
                f"This answer began on the model version {version.fingerprint}, which is gone. The "
                f"model is now served only as {listed(others)}. Send the request again."
            )
        links = [link for link in self._links if not version or link.version.name == version.name]
        if not (states := [link.readiness for link in links if not link.is_open]):
            return Unavailable("No serving cell has this model with a long enough context.")
        state = max(states, key=lambda one: (one.HasField("diagnosis"), one.max_model_len))
        error = Unavailable(state.reason or "The cell is draining. Try again shortly.")
        if state.HasField("diagnosis"):
            error.diagnosis, error.code = state.diagnosis, state.diagnosis.code
        return error

    def diagnoses(self) -> list[Diagnosis]:
        """Those that only a router can know."""
        return [*filter(None, (link.fault for link in self._links)), *self._mixed]

    def review(self) -> None:
        """After any change of a cell's readiness."""
        self.adapters.review()
        links = [link for link in self._links if link.model]
        serving = {link.version.name for link in links if link.readiness.ready}
        self._lost_at |= dict.fromkeys(self._serving - serving, time.monotonic())
        self._serving = serving
        earlier, self._progress = self._progress, {one: one.readiness.progress for one in links}
        for link, progress in self._progress.items():
            has_served = link.version.name in serving or link.version.name in self._lost_at
            if has_served and progress > earlier.get(link, progress):
                self._progress_at[link.version.name] = time.monotonic()
        # The longest of the cells that serve. Through an outage, the last that was served.
        for link in sorted(links, key=lambda one: (one.is_open, one.readiness.max_model_len)):
            name, length = link.version.name, link.readiness.max_model_len
            if link.is_open or (length and name not in self._lost_at):
                self._lengths[name] = length
        before, self._mixed = self._mixed, []
        for name in sorted(serving):
            cells = {str(link.address): link.version.fingerprint for link in self._open(name)}
            if len({*cells.values()}) > 1:
                self._mixed.append(mixed := mixed_versions(name, cells))
                if mixed not in before:
                    log_event(_log, logging.WARNING, sentence(mixed))

    def _open(self, name: str, adapter: str = "") -> list[SchedulerLink]:
        links = [link for link in self._links if link.is_open and link.version.name == name]
        return [link for link in links if not adapter or self.adapters.is_current(link, adapter)]

    def _named(self, name: str, models: list[Model]) -> Served:
        found = [one for one in models if name == one.card.name]
        if found := found or [one for one in models if name in one.card.aliases]:
            return Served(found[0], found[0].card.own_adapter.name)
        if found := [one for one in models if name in self.adapters.of(one.card.name)]:
            return Served(found[0], name)
        raise UnknownModel(f"This server has only {self._names(models)}.", "model")

    def _names(self, models: list[Model]) -> str:
        names = [one.card.name for one in models]
        names = [*dict.fromkeys(names + [x for one in names for x in self.adapters.of(one)])]
        more = f" and {len(names) - _MAX_LISTED} more" * (len(names) > _MAX_LISTED)
        return ", ".join(map(repr, names[:_MAX_LISTED])) + more


def _target(link: SchedulerLink, adapter: str) -> Target:
    assert link.model
    entry = link.adapters[adapter] if adapter else AdapterEntry()
    return Target(link.model, link.version, link.readiness.max_model_len, entry)
