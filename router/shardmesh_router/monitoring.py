"""The HTTP routes for operators: metrics, and the status page with its data."""

import fastapi

from shardmesh_common.metrics import CONTENT_TYPE, Load
from shardmesh_common.tasks import together
from shardmesh_protos.v1.status_pb2 import GetStatusResponse
from shardmesh_router import metrics
from shardmesh_router.engine import Engine
from shardmesh_router.scheduler_link import SchedulerLink

# They tell no more than figures, and a scraper has no key.
OPEN_PATHS = {"/metrics"}
_STATES = ("serving", "not_serving", "unreachable")


def add_monitoring(app: fastapi.FastAPI, engine: Engine, *, relays_metrics: bool) -> None:
    """If it `relays_metrics`, those of its one scheduler and that one's worker are added."""

    @app.get("/metrics", include_in_schema=False)
    async def prometheus() -> fastapi.Response:
        links = engine.cells.links
        load = _load(engine, await together(*map(_status, links)))
        for model in engine.cells.models():
            metrics.of_model(model.card.name)  # so that its series start at 0
        states = list(map(_state, links))
        page = metrics.page(load, {state: states.count(state) for state in _STATES})
        if relays_metrics and links and (reports := links[0].reports):
            page += (await reports.metrics()).exposition
        return fastapi.Response(page, media_type=CONTENT_TYPE)


async def _status(link: SchedulerLink) -> GetStatusResponse:
    return await link.reports.status() if link.reports else GetStatusResponse()


def _state(link: SchedulerLink) -> str:
    if not link.is_connected:
        return "unreachable"
    return "serving" if link.readiness.ready else "not_serving"


def _load(engine: Engine, cells: list[GetStatusResponse]) -> Load:
    groups = [group for cell in cells for group in cell.groups]
    return Load.of(groups, engine.intake.awaiting_cell)
