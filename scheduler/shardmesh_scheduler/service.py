"""The scheduler's process."""

import asyncio
import gc
import logging

from shardmesh_common import lifeline
from shardmesh_common.network.addresses import Address
from shardmesh_common.network.credentials import token_shared_locally
from shardmesh_common.tasks import in_background
from shardmesh_common.telemetry.metrics_port import serving_metrics
from shardmesh_common.telemetry.trace_export import is_exporting
from shardmesh_protos.v1.dispatch_pb2 import PinnedModel
from shardmesh_protos.v1.dispatch_pb2_grpc import add_DispatchServicer_to_server
from shardmesh_protos.v1.status_pb2 import GetStatusResponse
from shardmesh_protos.v1.status_pb2_grpc import add_StatusServicer_to_server
from shardmesh_scheduler.bring_up.lifecycle import CellState
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.fingerprint import ModelIdentity, cell_key
from shardmesh_scheduler.membership.listening import listening_address, membership_server
from shardmesh_scheduler.membership.roster import Roster
from shardmesh_scheduler.served_model import describe_model, served_model
from shardmesh_scheduler.serving.dispatch_service import DispatchService
from shardmesh_scheduler.settings import EngineSettings
from shardmesh_scheduler.telemetry import metrics
from shardmesh_scheduler.telemetry.status_service import StatusService, status_of

_log = logging.getLogger(__name__)
_GOODBYE_SECONDS = 0.5  # for routers and workers to be told that the stop is planned


class Scheduler:
    def __init__(self, name: str, settings: EngineSettings, address: Address, token: str) -> None:
        self._name = name
        self._settings = settings
        self._address = address
        self._token = token
        self._cell: Cell | None = None
        self._dispatch: DispatchService | None = None

    async def run(self, metrics_address: Address | None = None) -> None:
        if self._settings.trace_steps and not is_exporting():
            _log.warning("--trace-steps has no effect until OTEL_EXPORTER_OTLP_ENDPOINT is set.")
        # First, since a slow hub must not fail a liveness probe.
        async with serving_metrics(metrics_address, self._metrics):
            address = await listening_address(self._address, self._token)
            state = await in_background(self._state)
            gc.freeze()  # or a full collection would hold up steps to walk what was imported
            roster = Roster(address, state.model.source, cell_key(state.model, self._settings))
            # Under `serve`, no other worker will come and nobody is expected to fix things.
            self._cell = Cell(roster, state, gives_up=lifeline.has_parent())
            await self._serve(self._cell, address)

    async def drain(self, seconds: float) -> None:
        if self._dispatch:
            await self._dispatch.drain(seconds)

    def _metrics(self) -> bytes:
        return metrics.page(status_of(self._cell) if self._cell else GetStatusResponse())

    def _state(self) -> CellState:
        if not (left := lifeline.load_state()):
            model = describe_model(self._name, self._settings)
            return CellState(model, model.settings, ModelIdentity(model))
        pinned = PinnedModel.FromString(left)
        model = served_model(pinned.card, pinned.source, self._settings, is_restart=True)
        return CellState(model, model.settings, ModelIdentity(model, pinned.weights))

    async def _serve(self, cell: Cell, address: Address) -> None:
        services = "shardmesh.v1.Dispatch", "shardmesh.v1.Status"
        server = membership_server(cell.roster, self._token, *services)
        self._dispatch = DispatchService(cell)
        add_DispatchServicer_to_server(self._dispatch, server.grpc)
        add_StatusServicer_to_server(StatusService(cell), server.grpc)
        await server.start(address, "--listen", serving=True, small_packets=True)
        _log.info("Scheduling %s on %s", cell.model.card.name, address)
        try:
            with token_shared_locally(address, self._token):
                await cell.run()
        except asyncio.CancelledError:
            cell.roster.stopping.set()
            raise
        finally:
            await server.stop(_GOODBYE_SECONDS if cell.roster.stopping.is_set() else None)
