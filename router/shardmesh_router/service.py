"""The router's process."""

import asyncio
import contextlib
import logging
import math
import ssl
import sys
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from shardmesh_common import lifeline
from shardmesh_common.network.addresses import Address, listen
from shardmesh_common.network.channels import Server
from shardmesh_common.tasks import race
from shardmesh_router.api.access import Access
from shardmesh_router.api.connections import Connections, raise_file_limit
from shardmesh_router.api.grpc.service import SERVICE, InferenceService
from shardmesh_router.engine import Engine
from shardmesh_router.request import MAX_IMAGE_REQUEST_BYTES
from shardmesh_router.routing.migration import empty_draining_cells, rebalance_cells

_log = logging.getLogger(__name__)
# Time for clients to be told that their requests have ended.
_SHUTDOWN_SECONDS = 1
# Beside a busy thread, the loop waits this long for the GIL after each of its many system calls.
_SWITCH_SECONDS = 0.0005


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they stop the whole router, not this server alone


async def run_router(
    engine: Engine, app: FastAPI, http: Address, grpc: Address, access: Access, keep_alive: float
) -> None:
    caps = raise_file_limit()
    sys.setswitchinterval(_SWITCH_SECONDS)
    http_socket = listen(http, "--port")
    grpc_server = Server(
        [SERVICE],
        max_request_bytes=MAX_IMAGE_REQUEST_BYTES,
        credentials=access.grpc_credentials(),
        max_connections=caps.grpc,
    )
    InferenceService(engine, access).add_to(grpc_server.grpc)
    await grpc_server.start(grpc, "--grpc-port", serving=False)
    http_server = _HttpServer(
        uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            ssl_certfile=access.certificate,
            ssl_keyfile=access.private_key,
            ssl_ca_certs=access.client_authority and str(access.client_authority),
            ssl_cert_reqs=ssl.CERT_REQUIRED if access.client_authority else ssl.CERT_NONE,
            timeout_keep_alive=math.ceil(keep_alive),
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
    )
    http_server.config.load()
    serving_http = asyncio.create_task(http_server.serve(sockets=[]))
    scheme = "https" if access.certificate else "http"
    _log.info("Listening on %s://%s, and for gRPC on %s", scheme, http, grpc)
    try:
        await race(
            engine.cells.run(),
            Connections(http_server, http_socket, caps.http).run(),
            empty_draining_cells(engine.cells, engine.admission.streams),
            engine.catalog.adapters.keep_cells_current(),
            rebalance_cells(engine.cells),
            _report_health(engine, grpc_server),
        )
    finally:
        engine.admission.give_up()
        http_server.should_exit = True
        await asyncio.gather(serving_http, grpc_server.stop(_SHUTDOWN_SECONDS))


async def _report_health(engine: Engine, server: Server) -> None:
    cells, admission = engine.cells, engine.admission
    while True:
        await cells.changed.until(lambda: cells.catalog.is_ready and admission.is_open)
        await server.set_serving(True)
        lifeline.announce_ready()
        await race(
            cells.changed.until(lambda: not cells.catalog.is_ready),
            admission.changed.until(lambda: not admission.is_open),
        )
        await server.set_serving(False)
