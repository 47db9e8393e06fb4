"""`shardmesh status`: what the scheduler knows."""

import contextlib
import json
import time
from typing import Annotated, Any

import grpc
from cyclopts import Parameter
from google.protobuf.json_format import MessageToDict
from rich.console import Group
from rich.live import Live

from shardmesh_cli import flags, output
from shardmesh_common.addresses import Address
from shardmesh_common.credentials import find_local_token, read_token, token_metadata
from shardmesh_common.dialling import raise_if_misdirected, unreachable
from shardmesh_common.errors import OperatorError
from shardmesh_common.mesh_tls import scheduler_channel, use_mesh_tls
from shardmesh_protos.v1.status_pb2 import GetStatusRequest
from shardmesh_protos.v1.status_pb2_grpc import StatusStub

_TIMEOUT_SECONDS = 5
_WATCH_SECONDS = 1


def status(
    *,
    scheduler: flags.Scheduler = flags.DEFAULT_SCHEDULER,
    as_json: flags.Json = False,
    watch: Annotated[bool, Parameter(negative=())] = False,
    mesh_token_file: flags.TokenFile = None,
    mesh_tls: flags.MeshTls = None,
    config: flags.Config = None,
) -> None:
    """Show the mesh's workers, groups and ranks, and what is wrong.

    Parameters
    ----------
    watch
        Update every second, until Ctrl-C.
    """
    address = Address.parse(scheduler, "--scheduler")
    token = read_token(mesh_token_file)
    use_mesh_tls(mesh_tls)
    with Live(auto_refresh=False) if watch and not as_json else contextlib.nullcontext() as live:
        while True:
            report = _fetch(address, token or find_local_token(address))
            if as_json:
                print(json.dumps(report), flush=True)
            elif live:
                live.update(Group(*_render(report)), refresh=True)
            else:
                output.show(_render(report))
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)


def _fetch(address: Address, token: str) -> dict[str, Any]:
    with scheduler_channel(grpc, address.target()) as channel:
        try:
            response = StatusStub(channel).GetStatus(
                GetStatusRequest(), timeout=_TIMEOUT_SECONDS, metadata=token_metadata(token)
            )
        except grpc.RpcError as error:
            raise_if_misdirected(error.code(), address)
            raise OperatorError(unreachable(address, address.why_unanswered())) from None
    return MessageToDict(
        response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _render(report: dict[str, Any]) -> list[output.Part]:
    state = ("ready", "bold green") if report["ready"] else ("not ready", "bold red")
    parts: list[output.Part] = [output.line(f"{report['model']} is ").append(*state)]
    for worker in report["workers"]:
        summary = "Worker on {host}: {ranks} rank(s), ".format(**worker)
        parts.append(output.line(summary + _phase(worker)))
    for group in report["groups"]:
        summary = "Group {id}, epoch {epoch}: {state}, " + (
            "{running} running, {waiting} waiting, {kv_blocks_used} of {kv_blocks} KV blocks used"
            if group["state"] == "serving"
            else "in the phase {phase}"
        )
        heads = ["Rank", "Host", "Pid", "Phase", "Back end", "Threads", "Collectives"]
        rows = [
            [
                *(rank["rank"], _place(rank), rank["pid"] or "", _phase(rank)),
                *(rank["backend"], rank["threads"] or "", _collectives(rank)),
            ]
            for rank in group["ranks"]
        ]
        parts += [output.line(summary.format(**group)), output.table(heads, rows)]
    return parts + output.diagnoses(report["diagnoses"])


def _place(rank: dict[str, Any]) -> str:
    return str(rank["host"]) + ("" if rank["device"] == "cpu" else f" {rank['device']}")


def _phase(member: dict[str, Any]) -> str:
    return str(member["phase"]) + (f" {member['progress']:.0%}" if "progress" in member else "")


def _collectives(rank: dict[str, Any]) -> str:
    interface = "" if rank["transport"] == "shared-memory" else rank["interface"]
    return " on ".join(filter(None, [rank["transport"], interface]))
