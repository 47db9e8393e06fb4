"""`shardmesh status`: what the scheduler knows."""

import contextlib
import json
import time
from typing import Annotated, Any

import grpc
from cyclopts import Parameter
from google.protobuf.json_format import MessageToDict
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shardmesh_cli import flags
from shardmesh_common.addresses import Address
from shardmesh_common.channels import CHANNEL_OPTIONS
from shardmesh_common.credentials import find_local_token, read_token, token_metadata
from shardmesh_common.dialling import raise_if_misdirected, unreachable
from shardmesh_common.errors import OperatorError
from shardmesh_common.logs import printable
from shardmesh_protos.v1.status_pb2 import GetStatusRequest
from shardmesh_protos.v1.status_pb2_grpc import StatusStub

_TIMEOUT_SECONDS = 5
_WATCH_SECONDS = 1


def status(
    *,
    scheduler: flags.Scheduler = flags.DEFAULT_SCHEDULER,
    as_json: Annotated[bool, Parameter(name="--json", negative=())] = False,
    watch: Annotated[bool, Parameter(negative=())] = False,
    mesh_token_file: flags.TokenFile = None,
    config: flags.Config = None,
) -> None:
    """Show the mesh's workers, groups and ranks, and what is wrong.

    Parameters
    ----------
    as_json
        Print one line of JSON.
    watch
        Update every second, until Ctrl-C.
    """
    address = Address.parse(scheduler, "--scheduler")
    token = read_token(mesh_token_file)
    with Live(auto_refresh=False) if watch and not as_json else contextlib.nullcontext() as live:
        while True:
            report = _fetch(address, token or find_local_token(address))
            if as_json:
                print(json.dumps(report), flush=True)
            elif live:
                live.update(_render(report), refresh=True)
            else:
                Console().print(_render(report))
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)


def _fetch(address: Address, token: str) -> dict[str, Any]:
    with grpc.insecure_channel(str(address), CHANNEL_OPTIONS) as channel:
        try:
            response = StatusStub(channel).GetStatus(
                GetStatusRequest(), timeout=_TIMEOUT_SECONDS, metadata=token_metadata(token)
            )
        except grpc.RpcError as error:
            raise_if_misdirected(error.code(), address)
            raise OperatorError(unreachable(address)) from None
    return MessageToDict(
        response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


def _render(report: dict[str, Any]) -> Group:
    state = ("ready", "bold green") if report["ready"] else ("not ready", "bold red")
    parts: list[Text | Table] = [_line(f"{report['model']} is ").append(*state)]
    for worker in report["workers"]:
        parts.append(_line("Worker on {host}: {ranks} rank(s), ".format(**worker) + _phase(worker)))
    for group in report["groups"]:
        summary = (
            "Group {id}, epoch {epoch}: {state}, {running} running, {waiting} waiting, "
            "{kv_blocks_used} of {kv_blocks} KV blocks used"
        )
        table = Table("Rank", "Host", "Pid", "Phase", "Back end", "Threads", "Collectives")
        for rank in group["ranks"]:
            cells = [rank["rank"], rank["host"], rank["pid"], _phase(rank)]
            cells += [rank["backend"], rank["threads"] or "", rank["transport"]]
            table.add_row(*map(_line, cells))
        parts += [_line(summary.format(**group)), table]
    for diagnosis in report["diagnoses"]:
        parts += [_line("{code}: {message}".format(**diagnosis), "red"), _line(diagnosis["fix"])]
    return Group(*parts)


def _phase(member: dict[str, Any]) -> str:
    return str(member["phase"]) + (f" {member['progress']:.0%}" if "progress" in member else "")


def _line(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)
