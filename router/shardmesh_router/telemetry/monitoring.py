"""The HTTP routes for operators: metrics, and the status page with its data."""

import time
from collections import Counter
from pathlib import Path

import fastapi
from fastapi.responses import JSONResponse, RedirectResponse
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from starlette.types import Scope

from shardmesh_common.tasks import together
from shardmesh_common.telemetry.history import EVENTS
from shardmesh_common.telemetry.metrics import CONTENT_TYPE, Load, version
from shardmesh_protos.v1.status_pb2 import GetStatusResponse
from shardmesh_router.engine import Engine
from shardmesh_router.errors import RequestError
from shardmesh_router.routing.scheduler_link import SchedulerLink
from shardmesh_router.telemetry import metrics
from shardmesh_router.validation import Json

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_FILES = {
    f"/status/{file.name}".removesuffix("index.html"): file
    for file in (Path(__file__).parents[1] / "status_page").iterdir()
    if file.suffix in _TYPES
}
# The browser loads nothing from elsewhere, and refuses to turn a string into markup.
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
# Neither a scraper nor a browser's address bar has a key. The page's files hold no data.
OPEN_PATHS = {"/metrics", "/", "/status", *_PAGE_FILES}
_STATES = ("serving", "not_serving", "draining", "stopped", "unreachable")


def route_of(scope: Scope) -> str:
    """The path without --root-path."""
    return str(scope["path"]).removeprefix(scope["root_path"])


def add_monitoring(app: fastapi.FastAPI, engine: Engine, *, relays_metrics: bool) -> None:
    """If it `relays_metrics`, those of its one scheduler and that one's worker are added."""

    @app.get("/metrics", include_in_schema=False)
    async def prometheus() -> fastapi.Response:
        links = engine.cells.links
        load = _load(engine, await together(*map(SchedulerLink.status, links)))
        for model in engine.catalog.models():
            metrics.of_model(model.card.name)  # so that its series start at 0
        states = list(map(_state, links))
        faults = Counter(diagnosis.code for diagnosis in engine.catalog.diagnoses())
        page = metrics.page(load, {state: states.count(state) for state in _STATES}, faults)
        if relays_metrics and links and (reports := links[0].reports):
            page += (await reports.metrics()).exposition
        return fastapi.Response(page, media_type=CONTENT_TYPE)

    _add_status_page(app, engine)


def _add_status_page(app: fastapi.FastAPI, engine: Engine) -> None:
    router = {"version": version(), "started": time.time()}
    pages = {path: (file.read_bytes(), _TYPES[file.suffix]) for path, file in _PAGE_FILES.items()}

    async def page_file(http: fastapi.Request) -> fastapi.Response:
        content, kind = pages[route_of(http.scope)]
        return fastapi.Response(content, headers=_PAGE_HEADERS, media_type=kind)

    async def to_page(_: fastapi.Request) -> fastapi.Response:
        return RedirectResponse("status/")  # relative, so that it works under a proxy's prefix

    for path in pages:
        app.add_route(path, page_file, include_in_schema=False)
    for path in ("/", "/status"):
        app.add_route(path, to_page, include_in_schema=False)

    @app.get("/status/data", include_in_schema=False)
    async def data() -> fastapi.Response:
        links = engine.cells.links
        cells = await together(*map(SchedulerLink.status, links))
        models = [
            {"name": name, "task": model.task, "has_chat_template": bool(model.template.source)}
            for model in engine.catalog.models()
            for name in dict.fromkeys(
                [model.card.name, *engine.catalog.adapters.of(model.card.name)]
            )
        ]
        found = {
            "models": models,
            "cells": list(map(_described, links, cells)),
            "diagnoses": list(map(_as_json, engine.catalog.diagnoses())),
            "events": list(map(_as_json, EVENTS)),
            "load": _load(engine, cells)._asdict(),
            "totals": metrics.totals(),
        }
        return JSONResponse(router | _readiness(engine) | found, 200, {"Cache-Control": "no-store"})


def _readiness(engine: Engine) -> Json:
    try:
        engine.require_ready()
    except RequestError as error:
        return {"ready": False, "reason": str(error)}
    return {"ready": True}


def _as_json(message: Message) -> Json:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _described(link: SchedulerLink, status: GetStatusResponse) -> Json:
    state = {"address": str(link.address), "state": _state(link), "reason": link.readiness.reason}
    return _as_json(status) | state


def _state(link: SchedulerLink) -> str:
    if link.fault:
        return "not_serving"
    if link.is_retired:
        return "draining" if link.is_connected else "stopped"
    if not link.is_connected:
        return "unreachable"
    return "serving" if link.readiness.ready else "not_serving"


def _load(engine: Engine, cells: list[GetStatusResponse]) -> Load:
    groups = [group for cell in cells for group in cell.groups]
    return Load.of(groups, engine.admission.awaiting_cell)
