"""The scheduler's process."""

import gc
import logging

from shardmesh_common import lifeline
from shardmesh_common.addresses import Address
from shardmesh_common.credentials import token_shared_locally
from shardmesh_common.metrics_port import serving_metrics
from shardmesh_common.tasks import in_background
from shardmesh_common.trace_export import is_exporting
from shardmesh_protos.v1.dispatch_pb2_grpc import add_DispatchServicer_to_server
from shardmesh_protos.v1.status_pb2 import GetStatusResponse
from shardmesh_protos.v1.status_pb2_grpc import add_StatusServicer_to_server
from shardmesh_scheduler import metrics
from shardmesh_scheduler.bring_up.formation import Purpose
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.dispatch_service import DispatchService
from shardmesh_scheduler.listening import listening_address, membership_server
from shardmesh_scheduler.roster import Roster
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.settings import EngineSettings
from shardmesh_scheduler.status_service import StatusService, status_of

_log = logging.getLogger(__name__)


async def run_scheduler(
    name: str,
    settings: EngineSettings,
    address: Address,
    token: str,
    metrics_address: Address | None = None,
) -> None:
    if settings.trace_steps and not is_exporting():
        _log.warning("--trace-steps has no effect until OTEL_EXPORTER_OTLP_ENDPOINT is set.")
    cell: Cell | None = None

    def page() -> bytes:
        return metrics.page(status_of(cell) if cell else GetStatusResponse())

    # First, since a slow hub must not fail a liveness probe.
    async with serving_metrics(metrics_address, page):
        address = await listening_address(address, token)
        model = await in_background(lambda: describe_model(name, settings))
        gc.freeze()  # or a full collection would hold up steps to walk what was imported
        roster = Roster(address, model.source)
        # Under `serve`, no other worker will come and nobody is expected to mend things meanwhile.
        cell = Cell(roster, Purpose(model, settings), gives_up=lifeline.has_parent())
        await _serve(cell, address, token)


async def _serve(cell: Cell, address: Address, token: str) -> None:
    server = membership_server(cell.roster, token, "shardmesh.v1.Dispatch", "shardmesh.v1.Status")
    add_DispatchServicer_to_server(DispatchService(cell), server.grpc)
    add_StatusServicer_to_server(StatusService(cell), server.grpc)
    await server.start(address, "--listen", serving=True, small_packets=True)
    _log.info("Scheduling %s on %s", cell.model.card.name, address)
    try:
        with token_shared_locally(address, token):
            await cell.run()
    finally:
        await server.stop(grace=None)
