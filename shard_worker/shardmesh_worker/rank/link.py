"""A rank's stream to the scheduler."""

import queue
from collections.abc import Iterator
from typing import Any

import grpc

from shardmesh_common.network.credentials import read_token, token_metadata
from shardmesh_common.network.mesh_tls import scheduler_channel
from shardmesh_protos.v1 import membership_pb2 as pb
from shardmesh_protos.v1.membership_pb2_grpc import MembershipStub


class SchedulerLink:
    def __init__(self, address: str) -> None:
        # Holds little: the scheduler sends no third step before the first one's result.
        self._outbox: queue.SimpleQueue[pb.JoinRankRequest | None] = queue.SimpleQueue()
        self._channel = scheduler_channel(grpc, address)
        self._inbox: Iterator[pb.JoinRankResponse] = MembershipStub(self._channel).JoinRank(
            iter(self._outbox.get, None), metadata=token_metadata(read_token(None))
        )

    def send(self, **message: Any) -> None:
        self._outbox.put(pb.JoinRankRequest(**message))

    def close(self) -> None:
        """Any thread may call it, to end another's wait in `receive`."""
        self._channel.close()
        self._outbox.put(None)  # ends gRPC's thread that reads it

    def receive(self) -> pb.JoinRankResponse | None:
        """The next message, or None once the stream has ended. Keepalives bound the wait."""
        try:
            return next(self._inbox, None)
        except grpc.RpcError:
            return None
