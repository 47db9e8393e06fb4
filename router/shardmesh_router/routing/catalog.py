"""The models that a router's cells serve, by name, and why one cannot be served."""

import logging
import time
from collections.abc import Collection
from typing import NamedTuple

from shardmesh_common.errors import mixed_versions, sentence
from shardmesh_common.telemetry.history import log_event
from shardmesh_common.wording import listed
from shardmesh_protos.v1.inference_pb2 import Diagnosis
from shardmesh_router.errors import Invalid, Unavailable, UnknownModel
from shardmesh_router.processing.model import Model
from shardmesh_router.routing.scheduler_link import SchedulerLink, Version

_log = logging.getLogger(__name__)
# New requests wait this far into an outage, so that a restart fails none. Later ones get its cause.
RESTART_SECONDS = 30


class Target(NamedTuple):
    """What a request is prepared for."""

    model: Model
    version: Version
    context: int


class Catalog:
    def __init__(self, links: Collection[SchedulerLink]) -> None:
        """`links` is a live view."""
        self._links = links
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
        if not (models := ([] if name else self.models()) or self.models(retired=True)):
            raise self.unavailable()
        found = [one for one in models if name in ("", one.card.name)]
        if len(found := found or [one for one in models if name in one.card.aliases][:1]) == 1:
            return found[0]
        names = ", ".join(repr(model.card.name) for model in models)
        if name:
            raise UnknownModel(f"This server has only {names}.", "model")
        raise Invalid(f"This server has {names}. Name one.", "model")

    def max_model_len(self, model: Model) -> int:
        return self._lengths[model.card.name]

    def fingerprints(self, name: str) -> list[str]:
        """Those that a new request may get."""
        return sorted({link.version.fingerprint for link in self._open(name)})

    def targets(self, name: str) -> list[Target]:
        """The version of the least loaded cell, and then one with a longer context, if any."""
        if not (links := self._open(name)):
            model = self.model(name)
            version = next(link.version for link in self._links if link.model is model)
            return [Target(model, version, self._lengths[name])]
        idlest = min(links, key=lambda link: link.load).version
        links.sort(key=lambda one: (one.readiness.max_model_len, one.version == idlest))
        first = [link for link in links if link.version == idlest][-1]
        return [
            Target(link.model, link.version, link.readiness.max_model_len)
            for link in dict.fromkeys([first, links[-1]])
            if link.model
        ]

    def can_start(self, name: str, length: int) -> bool:
        """Whether a cell of any version would take a new request of this length."""
        return any(link.readiness.max_model_len >= length for link in self._open(name))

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

    def unavailable(self, version: Version | None = None) -> Unavailable:
        if not self._links:
            return Unavailable("The router is starting. Try again shortly.")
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

    def _open(self, name: str) -> list[SchedulerLink]:
        return [link for link in self._links if link.is_open and link.version.name == name]
