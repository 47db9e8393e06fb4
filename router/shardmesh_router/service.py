"""The router's process."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Iterator

import uvicorn

from shardmesh_common import lifeline
from shardmesh_common.addresses import Address, listen
from shardmesh_common.channels import Server
from shardmesh_common.tasks import race
from shardmesh_protos.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from shardmesh_router.access import Access
from shardmesh_router.engine import Engine
from shardmesh_router.grpc_api import InferenceService
from shardmesh_router.openai_api.app import create_app
from shardmesh_router.request import MAX_PICTURE_REQUEST_BYTES

_log = logging.getLogger(__name__)
# Time for clients to be told that their requests have ended.
_SHUTDOWN_SECONDS = 1


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they stop the whole router, not this server alone


async def run_router(
    engine: Engine, http: Address, grpc: Address, access: Access, *, relays_metrics: bool = False
) -> None:
    http_socket = listen(http, "--port")
    grpc_server = Server(
        ["shardmesh.v1.Inference"],
        max_request_bytes=MAX_PICTURE_REQUEST_BYTES,
        credentials=access.grpc_credentials(),
    )
    add_InferenceServicer_to_server(InferenceService(engine, access), grpc_server.grpc)
    await grpc_server.start(grpc, "--grpc-port", serving=False)
    http_server = _HttpServer(
        uvicorn.Config(
            create_app(engine, access, relays_metrics=relays_metrics),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            ssl_certfile=access.certificate,
            ssl_keyfile=access.private_key,
            ssl_ca_certs=access.client_authority and str(access.client_authority),
            ssl_cert_reqs=ssl.CERT_REQUIRED if access.client_authority else ssl.CERT_NONE,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
    )
    serving_http = asyncio.create_task(http_server.serve([http_socket]))
    scheme = "https" if access.certificate else "http"
    _log.info("Listening on %s://%s, and for gRPC on %s", scheme, http, grpc)
    try:
        await race(engine.cells.run(), _report_health(engine, grpc_server))
    finally:
        engine.intake.give_up()
        http_server.should_exit = True
        await asyncio.gather(serving_http, grpc_server.stop(_SHUTDOWN_SECONDS))


async def _report_health(engine: Engine, server: Server) -> None:
    cells, intake = engine.cells, engine.intake
    while True:
        await cells.changed.until(lambda: cells.is_ready and intake.is_open)
        await server.set_serving(True)
        lifeline.announce_ready()
        await race(
            cells.changed.until(lambda: not cells.is_ready),
            intake.changed.until(lambda: not intake.is_open),
        )
        await server.set_serving(False)
