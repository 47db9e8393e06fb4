"""The cells that a router spreads over: which there are, what they serve, and which to use."""

import asyncio
import contextlib
import gc
import ipaddress
import socket
import time
from collections.abc import Sequence

from shardmesh_common.addresses import Address
from shardmesh_common.shares import lead_for_prefix
from shardmesh_common.tasks import Signal, in_background, within
from shardmesh_protos.v1.dispatch_pb2 import ModelCard, Submission
from shardmesh_router.errors import Invalid, Unavailable, UnknownModel
from shardmesh_router.model import Model, auto_tokenizer
from shardmesh_router.recent import Recent
from shardmesh_router.scheduler_link import SchedulerLink

_RESOLVE_EVERY_SECONDS = 5
_RESOLVE_SECONDS = 2
_PREFIX_LENGTHS = (512, 256, 128, 64, 32)  # no longer one earns a greater lead
_REMEMBERED_PREFIXES = 2**15


class Cells:
    def __init__(self, addresses: Sequence[Address], token: str) -> None:
        self.changed = Signal()
        self._addresses = addresses
        self._token = token
        self._links: dict[Address, SchedulerLink] = {}
        self._loading = asyncio.Lock()
        self._serving: set[Model] = set()
        self._lost_at: dict[str, float] = {}  # when a model that was served last stopped being so
        self._lengths: dict[str, int] = {}
        self._last_sent = Recent[int, SchedulerLink](_REMEMBERED_PREFIXES)  # by a prefix's hash

    async def run(self) -> None:
        await in_background(auto_tokenizer)
        gc.freeze()  # or a full collection would pause all streams to walk what was imported
        tasks: dict[Address, asyncio.Task[None]] = {}
        try:
            while True:
                wanted = await in_background(lambda: {*_expanded(self._addresses)})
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
                    task.result()  # a refusal, which dialling again would not mend
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    @property
    def is_ready(self) -> bool:
        return bool(self._serving)

    @property
    def links(self) -> list[SchedulerLink]:
        return [self._links[address] for address in sorted(self._links)]

    def models(self) -> list[Model]:
        """One for each name: that of the least loaded cell that serves, if one does."""
        links = sorted(self._links.values(), key=lambda one: (one.readiness.ready, -one.load))
        found = {link.model.card.name: link.model for link in links if link.model}
        return [found[name] for name in sorted(found) if name in self._lengths]

    def model(self, name: str) -> Model:
        if not (models := self.models()):
            raise self.unavailable()
        if len(found := [one for one in models if name in ("", one.card.name)]) == 1:
            return found[0]
        names = ", ".join(repr(model.card.name) for model in models)
        if name:
            raise UnknownModel(f"This server has only {names}.", "model")
        raise Invalid(f"This server has {names}. Name one.", "model")

    def max_model_len(self, model: Model) -> int:
        return self._lengths[model.card.name]

    def seconds_down(self, model: Model) -> float:
        """0 while it is served, and infinite if it never was."""
        if model in self._serving:
            return 0
        return time.monotonic() - self._lost_at.get(model.card.name, float("-inf"))

    def unavailable(self, model: Model | None = None) -> Unavailable:
        links = [link for link in self._links.values() if model in (None, link.model)]
        states = [link.readiness for link in links if not link.readiness.ready]
        if not self._links:
            return Unavailable("The router is starting. Try again shortly.")
        if not states:
            return Unavailable("No cell that serves has this model, or room for this request.")
        state = max(states, key=lambda one: (one.HasField("diagnosis"), one.max_model_len))
        error = Unavailable(state.reason)
        if state.HasField("diagnosis"):
            error.diagnosis, error.code = state.diagnosis, state.diagnosis.code
        return error

    def choose(self, model: Model, submission: Submission) -> SchedulerLink | None:
        """The least loaded, with a lead for the one that last got the same prefix."""
        needed = len(submission.token_ids) + submission.max_tokens - 1
        links = [
            link
            for link in self._links.values()
            if link.model is model
            and link.readiness.ready
            and link.readiness.max_model_len >= needed
        ]
        if len(links) < 2:
            return next(iter(links), None)
        start = tuple(submission.token_ids[: _PREFIX_LENGTHS[0]])
        keys = {
            n: hash((submission.cache_salt, start[:n])) for n in _PREFIX_LENGTHS if n <= len(start)
        }
        held = {self._last_sent.get(key): n for n, key in reversed(keys.items())}
        best = min(links, key=lambda link: link.load - lead_for_prefix(held.get(link, 0)))
        for key in keys.values():
            self._last_sent.put(key, best)
        return best

    async def _model_of(self, card: ModelCard) -> Model:
        """Cells with the same card share one, and only between those can an answer move."""
        async with self._loading:
            known = (link.model for link in self._links.values() if link.model)
            same = next((model for model in known if model.card == card), None)
            return same or await in_background(lambda: Model(card))

    def _review(self) -> None:
        links = [(link.model, link.readiness) for link in self._links.values() if link.model]
        serving = {model for model, readiness in links if readiness.ready}
        for model in self._serving - serving:
            self._lost_at[model.card.name] = time.monotonic()
        self._serving = serving
        # The longest of the cells that serve. Through an outage, the last that was served.
        for model, readiness in sorted(links, key=lambda one: (one[1].ready, one[1].max_model_len)):
            if readiness.ready or (
                readiness.max_model_len and model.card.name not in self._lost_at
            ):
                self._lengths[model.card.name] = readiness.max_model_len
        self.changed.fire()


def _expanded(addresses: Sequence[Address]) -> list[Address]:
    """A name with several addresses of one family stands for a cell at each."""
    found = []
    for address in addresses:
        ips = _resolved(address)
        family = [ip for ip in ips if ":" not in ip] or ips
        found += [address._replace(host=ip) for ip in family] if len(family) > 1 else [address]
    return found


def _resolved(address: Address) -> list[str]:
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(address.host))]
    if address.names_this_host:
        return []  # this host's own name means one scheduler, whatever its addresses
    try:
        entries = within(_RESOLVE_SECONDS, lambda: socket.getaddrinfo(*address))
    except (OSError, UnicodeError):
        return []
    return sorted({str(entry[4][0]) for entry in entries})
