"""The scheduler's process."""

import logging
import socket

from shardmesh_common.addresses import Address
from shardmesh_common.channels import Server
from shardmesh_common.credentials import TOKEN_VARIABLE, TokenInterceptor, token_shared_locally
from shardmesh_common.errors import OperatorError
from shardmesh_common.tasks import forever, in_background
from shardmesh_protos.v1.dispatch_pb2_grpc import add_DispatchServicer_to_server
from shardmesh_protos.v1.membership_pb2_grpc import add_MembershipServicer_to_server
from shardmesh_protos.v1.status_pb2_grpc import add_StatusServicer_to_server
from shardmesh_scheduler.cell import Cell
from shardmesh_scheduler.dispatch_service import DispatchService
from shardmesh_scheduler.membership_service import MembershipService
from shardmesh_scheduler.served_model import describe_model
from shardmesh_scheduler.settings import EngineSettings
from shardmesh_scheduler.status_service import StatusService

_log = logging.getLogger(__name__)
_SERVICES = ["shardmesh.v1.Dispatch", "shardmesh.v1.Membership", "shardmesh.v1.Status"]


async def run_scheduler(name: str, settings: EngineSettings, address: Address, token: str) -> None:
    if not token and not address.is_loopback:
        raise OperatorError(
            f"unauthenticated: other hosts can reach {address}, so the scheduler needs a token. "
            f"Give every service the same secret in {TOKEN_VARIABLE} or --mesh-token-file."
        )
    model = await in_background(lambda: describe_model(name, settings))
    is_wildcard = address != address.dialable()
    advertised = address._replace(host=socket.gethostname()) if is_wildcard else address
    cell = Cell(model, settings, str(advertised))

    server = Server(_SERVICES, [TokenInterceptor(token)] if token else [])
    add_DispatchServicer_to_server(DispatchService(cell), server.grpc)
    add_MembershipServicer_to_server(MembershipService(cell), server.grpc)
    add_StatusServicer_to_server(StatusService(cell), server.grpc)
    await server.start(address, "--listen", serving=True)
    _log.info("Scheduling %s on %s", model.card.name, address)
    try:
        with token_shared_locally(address, token):
            await forever()
    finally:
        await server.stop(grace=None)
