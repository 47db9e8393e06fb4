"""The images' health check: `python -m shardmesh_cli.health`.

It reads the command line of the container's first process, so it suits any service and flags.
"""

import contextlib
import http.client
import os
import socket
import ssl
import sys
from pathlib import Path
from typing import Any

from shardmesh_cli.commands.scheduler_status import status_of
from shardmesh_cli.flags import RouterFlags
from shardmesh_cli.main import app_for
from shardmesh_common.errors import OperatorError
from shardmesh_common.network.addresses import Address
from shardmesh_common.network.credentials import read_token
from shardmesh_common.network.mesh_tls import use_mesh_tls
from shardmesh_protos.v1.status_pb2 import GetStatusResponse, GroupStatus

_TIMEOUT_SECONDS = 3


def check(arguments: list[str]) -> None:
    """Raise with what is wrong. A command that is no service has nothing to check."""
    app, words = app_for(arguments)
    command, bound, _ = app.parse_args(words)
    bound.apply_defaults()
    given = bound.arguments
    match command.__name__:
        case "router" | "serve" | "ray":
            _check_router(given["ports"])
        case "scheduler":
            _status(Address.parse(given["listen"], "--listen").dialable(), given)
        case "worker":
            _check_worker(_status(Address.parse(given["scheduler"], "--scheduler"), given))


def _check_router(ports: RouterFlags) -> None:
    address = ports.addresses()[0].dialable()
    router = http.client.HTTPConnection(*address, timeout=_TIMEOUT_SECONDS)
    if ports.ssl_certfile:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # its own port, to which it tells nothing
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        router = http.client.HTTPSConnection(*address, timeout=_TIMEOUT_SECONDS, context=context)
    try:
        if ports.ssl_client_ca:  # only clients have a certificate that it would take
            socket.create_connection(address, _TIMEOUT_SECONDS).close()
            return
        with contextlib.closing(router):
            router.request("GET", "/health")
            if (reply := router.getresponse()).status != http.HTTPStatus.OK:
                raise OperatorError(reply.read().decode(errors="replace"))
    except (OSError, http.client.HTTPException) as error:
        raise OperatorError(f"The router does not answer at {address}: {error}") from None


def _status(scheduler: Address, given: dict[str, Any]) -> GetStatusResponse:
    use_mesh_tls(given["mesh_tls"])
    return status_of(scheduler, read_token(given["mesh_token_file"]))


def _check_worker(status: GetStatusResponse) -> None:
    """A worker that only waits for peers passes, or a rolling update would never reach them."""
    host = socket.gethostname()
    phases = {worker.phase for worker in status.workers if worker.host == host}
    if not phases:
        raise OperatorError("This worker has not joined its scheduler.")
    if busy := phases - {"starting", "running"}:
        raise OperatorError(f"This worker is {min(busy)} the model.")
    for group in status.groups:
        is_ours = any(rank.host == host for rank in group.ranks)
        if is_ours and group.state != "serving" and not _has_version_skew(group, status):
            raise OperatorError(f"This worker's group {group.id} is in the phase {group.phase}.")


def _has_version_skew(group: GroupStatus, status: GetStatusResponse) -> bool:
    """As a half-updated group has. All its workers wait for peers, named or not."""
    hosts = {rank.host for rank in group.ranks}
    return any(
        diagnosis.code == "version-skew"
        and len(diagnosis.hosts) > 1
        and {*diagnosis.hosts} <= hosts
        for diagnosis in status.diagnoses
    )


def main() -> None:
    words = os.fsdecode(Path("/proc/1/cmdline").read_bytes()).split("\0")[:-1]
    names = list(map(os.path.basename, words))  # an interpreter or an init may come before it
    if "shardmesh" not in names:
        sys.exit("The container's first process is not shardmesh. Give it another health check.")
    try:
        check(words[names.index("shardmesh") + 1 :])
    except OperatorError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
