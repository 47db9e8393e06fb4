"""Flags that several commands share."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from shardmesh_common.addresses import GRPC_PORT, HTTP_PORT, LOOPBACK, SCHEDULER_PORT, Address
from shardmesh_common.errors import require_range
from shardmesh_scheduler.settings import EngineSettings

DEFAULT_SCHEDULER = f"{LOOPBACK}:{SCHEDULER_PORT}"

Model = Annotated[str, Parameter(help="A name on the Hugging Face hub, or a folder.")]
Scheduler = Annotated[str, Parameter(help="The scheduler's address, as HOST:PORT.")]
Config = Annotated[Path | None, Parameter(help="A YAML file with flag names as its keys.")]
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print one line of JSON.")]
TokenFile = Annotated[
    Path | None, Parameter(help="Holds the mesh's secret. Default: SHARDMESH_MESH_TOKEN.")
]
Engine = Annotated[EngineSettings, Parameter(name="*", group="Engine")]


@Parameter(name="*", group="Router")
@dataclass(frozen=True, kw_only=True)
class RouterFlags:
    host: str = LOOPBACK
    """The address at which clients reach the router."""
    port: int = HTTP_PORT
    """The port of the OpenAI API."""
    grpc_port: int = GRPC_PORT
    """The port of the gRPC API, which the SDK uses."""

    def addresses(self) -> tuple[Address, Address]:
        return (
            Address.parse(f"{self.host}:{self.port}", "--host with --port"),
            Address.parse(f"{self.host}:{self.grpc_port}", "--host with --grpc-port"),
        )


@Parameter(name="*", group="Worker")
@dataclass(frozen=True, kw_only=True)
class DeviceFlags:
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """What ranks run on. auto takes GPUs where torch can use them."""
    threads_per_rank: int | None = None
    """Default: the cores that the process may use, shared out among the host's ranks."""

    def check(self) -> None:
        require_count("--threads-per-rank", self.threads_per_rank)


def require_count(flag: str, value: int | None) -> None:
    require_range(flag, value, 1, 1024)


def as_arguments(flags: EngineSettings | RouterFlags | DeviceFlags) -> list[str]:
    """The command line that gives a child process the same flags."""
    return [
        f"--{field.name.replace('_', '-')}={value}"
        for field in fields(flags)
        if (value := getattr(flags, field.name)) != field.default
    ]
