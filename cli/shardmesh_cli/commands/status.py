"""`shardmesh status`: what each scheduler knows."""

import contextlib
import json
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from cyclopts import Parameter
from google.protobuf.json_format import MessageToDict
from rich.console import Group
from rich.live import Live

from shardmesh_cli import flags, output
from shardmesh_cli.commands.scheduler_status import status_of
from shardmesh_common.errors import OperatorError, mixed_versions
from shardmesh_common.network.addresses import Address, expanded, parse_schedulers
from shardmesh_common.network.credentials import find_local_token, read_token
from shardmesh_common.network.mesh_tls import use_mesh_tls

_TIMEOUT_SECONDS = 5
_WATCH_SECONDS = 1
_CELLS_AT_ONCE = 16


def status(
    *,
    scheduler: list[str] | None = None,
    as_json: flags.Json = False,
    watch: Annotated[bool, Parameter(negative=())] = False,
    check: Annotated[bool, Parameter(negative=())] = False,
    mesh_token_file: flags.TokenFile = None,
    mesh_tls: flags.MeshTls = None,
    config: flags.Config = None,
) -> None:
    """Show the mesh's workers, groups and ranks, and what is wrong.

    Parameters
    ----------
    scheduler
        Each cell's scheduler as HOST:PORT, as for a router. --json prints one line per cell.
    watch
        Update every second, until Ctrl-C.
    check
        Exit with status 1 unless every cell is ready.
    """
    addresses = parse_schedulers(scheduler or [flags.DEFAULT_SCHEDULER])
    token = read_token(mesh_token_file)
    use_mesh_tls(mesh_tls)
    if watch and check:
        raise OperatorError("--check exits at once, so it cannot be combined with --watch.")
    with Live(auto_refresh=False) if watch and not as_json else contextlib.nullcontext() as live:
        while True:
            reports = _fetch_all(list(dict.fromkeys(expanded(addresses))), token)
            if as_json:
                print("\n".join(map(json.dumps, reports)), flush=True)
            elif live:
                live.update(Group(*_render_all(reports)), refresh=True)
            else:
                output.show(_render_all(reports))
            if not watch:
                break
            time.sleep(_WATCH_SECONDS)
    if any("error" in one or (check and not one["ready"]) for one in reports):
        sys.exit(1)


def _fetch_all(addresses: list[Address], token: str) -> list[dict[str, Any]]:
    """Among several, a cell that does not answer must not hide the others."""

    def fetch(address: Address) -> dict[str, Any]:
        try:
            response = status_of(address, token or find_local_token(address), _TIMEOUT_SECONDS)
        except OperatorError as error:
            if len(addresses) == 1:
                raise
            return {"address": str(address), "ready": False, "error": str(error)}
        report = MessageToDict(
            response, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        return {"address": str(address), **report}

    with ThreadPoolExecutor(_CELLS_AT_ONCE) as pool:
        return list(pool.map(fetch, addresses))


def _render_all(reports: list[dict[str, Any]]) -> list[output.Part]:
    parts: list[output.Part] = []
    fingerprints: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for report in reports:
        if len(reports) > 1:
            parts.append(output.line(f"Cell {report['address']}", "bold underline"))
        parts += [output.line(report["error"], "red")] if "error" in report else _render(report)
        if report["ready"]:
            fingerprints[report["model"]][report["address"]] = report["fingerprint"]
    for name, cells in fingerprints.items():
        if len({*cells.values()}) > 1:
            parts += output.diagnoses([MessageToDict(mixed_versions(name, cells))])
    return parts


def _render(report: dict[str, Any]) -> list[output.Part]:
    state = ("ready", "bold green") if report["ready"] else ("not ready", "bold red")
    state = ("draining", "bold yellow") if report["draining"] else state
    parts: list[output.Part] = [output.line(f"{report['model']} is ").append(*state)]
    for name in ("fingerprint", "revision"):
        if report[name]:
            parts.append(output.line(f"{name.capitalize()}: {report[name]}"))
    for worker in report["workers"]:
        summary = "Worker on {host}: {ranks} rank(s), ".format(**worker) + _phase(worker)
        spare = f", {worker['spare_ranks']} spare" if worker["spare_ranks"] else ""
        parts.append(output.line(f"{summary}{spare}, pid {worker['pid']}"))
    for group in report["groups"]:
        summary = "Group {id} ({layout}), epoch {epoch}: {state}, " + (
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
