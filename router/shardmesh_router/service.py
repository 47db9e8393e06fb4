"""The router's process."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

import uvicorn

from shardmesh_common.addresses import Address, listen
from shardmesh_common.channels import Server
from shardmesh_protos.v1.inference_pb2_grpc import add_InferenceServicer_to_server
from shardmesh_router.access import Access
from shardmesh_router.engine import Engine
from shardmesh_router.grpc_api import InferenceService
from shardmesh_router.openai_api.app import create_app
from shardmesh_router.request import MAX_REQUEST_BYTES
from shardmesh_router.scheduler_link import SchedulerLink

_log = logging.getLogger(__name__)
# Time for clients to be told that their requests have ended.
_SHUTDOWN_SECONDS = 1


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they stop the whole router, not this server alone


async def run_router(
    scheduler: Address, token: str, http: Address, grpc: Address, access: Access
) -> None:
    link = SchedulerLink(scheduler, token)
    engine = Engine(link)

    http_socket = listen(http, "--port")
    grpc_server = Server(["shardmesh.v1.Inference"], max_request_bytes=MAX_REQUEST_BYTES)
    add_InferenceServicer_to_server(InferenceService(engine, access), grpc_server.grpc)
    await grpc_server.start(
        grpc, "--grpc-port", serving=False, credentials=access.grpc_credentials()
    )
    http_server = _HttpServer(
        uvicorn.Config(
            create_app(engine, access),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            ssl_certfile=access.certificate,
            ssl_keyfile=access.private_key,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
    )
    serving_http = asyncio.create_task(http_server.serve([http_socket]))
    scheme = "https" if access.certificate else "http"
    _log.info("Listening on %s://%s, and for gRPC on %s", scheme, http, grpc)
    try:
        await link.run(grpc_server.set_serving)
    finally:
        http_server.should_exit = True
        await asyncio.gather(serving_http, grpc_server.stop(_SHUTDOWN_SECONDS))
