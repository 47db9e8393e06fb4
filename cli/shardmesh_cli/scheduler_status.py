"""One look at a scheduler's status, for code that acts on it."""

from collections.abc import Callable

import grpc

from shardmesh_common.addresses import Address
from shardmesh_common.credentials import token_metadata
from shardmesh_common.mesh_tls import scheduler_channel
from shardmesh_protos.v1.status_pb2 import GetStatusRequest, GetStatusResponse
from shardmesh_protos.v1.status_pb2_grpc import StatusStub

_TIMEOUT_SECONDS = 3


def status_of(scheduler: Address, token: str) -> GetStatusResponse | None:
    """None if it does not answer."""
    with scheduler_channel(grpc, scheduler.target()) as channel:
        ask: Callable[..., GetStatusResponse] = StatusStub(channel).GetStatus
        try:
            return ask(GetStatusRequest(), timeout=_TIMEOUT_SECONDS, metadata=token_metadata(token))
        except grpc.RpcError:
            return None
