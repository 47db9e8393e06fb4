"""Runs one rank at a time on a device. The scheduler says when to replace the rank."""

import dataclasses
import logging
import os
from collections.abc import Callable

from shardmesh_common.lifeline import describe_exit
from shardmesh_common.tasks import Signal, forever, race
from shardmesh_protos.v1.questions_pb2 import RankState
from shardmesh_worker.agent.rank_process import RankProcess, RankSpec
from shardmesh_worker.agent.standby import Standby
from shardmesh_worker.kept_weights import KeptWeights

_log = logging.getLogger(__name__)


class DeviceSlot:
    """It outlasts a scheduler, and so do the weights that it keeps."""

    def __init__(self, token: str, standby: Standby) -> None:
        self.weights = KeptWeights.create()
        self.has_served = False  # since `run` was called
        self._token = token
        self._standby = standby
        self._rank: RankProcess | None = None
        self._is_current = False  # the rank is the one that the scheduler wants
        self._may_reuse = True
        self._changed = Signal()

    async def run(self, spec: RankSpec, report: Callable[[RankState], None]) -> None:
        """For one scheduler. After it, `vacate` or `close` ends the rank."""
        self._wanted, self.has_served = spec.generation, False
        while True:
            spec = dataclasses.replace(spec, generation=self._wanted)
            if self._rank:
                self._rank.rejoin(spec)
            else:
                self._rank = await RankProcess(spec, self.weights).start(self._token, self._standby)
            rank, self._is_current = self._rank, spec.generation == self._wanted
            self._changed.fire()
            report(rank.state())
            await race(self._watch(rank, report), self._changed.until(self._is_outdated))
            if rank.is_forked and not rank.has_served:
                self._standby.discard()  # the fault may lie in what it has imported
            await self.vacate()

    def restart(self, generation: int, *, may_reuse: bool) -> None:
        self._wanted, self._may_reuse, self._is_current = generation, may_reuse, False
        self._changed.fire()

    async def vacate(self) -> None:
        """End the rank's epoch. Only a GPU's process can outlast that."""
        self._is_current = False
        if not (rank := self._rank):
            return
        self.has_served |= rank.has_served
        if not (self._may_reuse and await rank.end_epoch()):
            await rank.stop(gently=False)  # it may be frozen, or stuck in a collective
            if rank.met_bad_memory:
                self.weights.clear()
            self._rank = None
            rank.close()
        self._may_reuse = True

    def drop_weights(self) -> None:
        if self._is_current:  # or the last rank may still be reading them
            self.weights.clear()

    async def close(self) -> None:
        if self._rank:
            await self._rank.stop(gently=True)
            self._rank.close()
        os.close(self.weights.descriptor)

    async def settled(self) -> RankProcess:
        """The present rank, once an earlier one has gone and freed its device."""
        await self._changed.until(lambda: self._is_current)
        assert self._rank
        return self._rank

    async def state(self, *, with_stack: bool, with_connections: bool) -> RankState:
        if with_stack:
            await (await self.settled()).dump_stack()
        ips = await (await self.settled()).unanswering_ips() if with_connections else []
        state = (await self.settled()).state()
        state.unanswering_ips.extend(ips)
        return state

    def state_now(self) -> RankState | None:
        return self._rank.state() if self._rank and self._is_current else None

    @property
    def kept_bytes(self) -> int:
        """Of its device's memory, what its next load would reuse or free."""
        if not self._rank:
            return self.weights.nbytes
        return self._rank.kept_bytes + self.weights.nbytes if self._rank.is_unloaded else 0

    def _is_outdated(self) -> bool:
        return not self._is_current

    async def _watch(self, rank: RankProcess, report: Callable[[RankState], None]) -> None:
        """A stall is reported at each look, since the scheduler waits while a peer still moves."""
        is_starting = True
        while not (state := await rank.look()).ending:
            if is_starting and rank.has_served:  # no sooner, or its import would delay the start
                is_starting = False
                await self._standby.start()
            if 0 < state.limit_seconds < state.quiet_seconds or rank.has_advanced:
                report(state)
        report(state)
        # The scheduler sends a diagnosis back only for a rank that is in a group.
        if not state.error.code and state.ending != describe_exit(0):
            _log.warning("The rank with pid %d %s", state.pid, state.ending)
        await forever()
