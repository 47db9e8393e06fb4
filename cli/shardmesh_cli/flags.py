"""Flags that several commands share."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from shardmesh_common.errors import OperatorError, Problems, require_range
from shardmesh_common.network.addresses import (
    GRPC_PORT,
    HTTP_PORT,
    LOOPBACK,
    SCHEDULER_PORT,
    Address,
)
from shardmesh_common.network.credentials import is_api_key
from shardmesh_scheduler.settings import EngineSettings

DEFAULT_SCHEDULER = f"{LOOPBACK}:{SCHEDULER_PORT}"

Model = Annotated[str, Parameter(help="A name on the Hugging Face hub, or a folder.")]
Scheduler = Annotated[str, Parameter(help="The scheduler's address, as HOST:PORT.")]
Config = Annotated[Path | None, Parameter(help="A YAML file with flag names as its keys.")]
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print one line of JSON.")]
TokenFile = Annotated[
    Path | None, Parameter(help="A file with the mesh token. Default: SHARDMESH_MESH_TOKEN.")
]
MeshTls = Annotated[
    Path | None, Parameter(help="A folder with ca.crt, tls.crt and tls.key, for TLS in the mesh.")
]
LogFormat = Annotated[
    Literal["text", "json"], Parameter(help="Write each log line as plain text or as JSON.")
]
MetricsListen = Annotated[
    str | None, Parameter(help="Serve /metrics and /health at this HOST:PORT. Default: off.")
]
ApiKey = Annotated[str | None, Parameter(help="The router's key. Default: SHARDMESH_API_KEY.")]
Authorities = Annotated[
    Path | None, Parameter(help="A PEM file of the certificates to trust for the router's TLS.")
]
ClientCertificate = Annotated[
    Path | None, Parameter(help="A PEM certificate to present to a router that requires one.")
]
ClientKey = Annotated[
    Path | None, Parameter(help="That certificate's private key, unless it is in the same file.")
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
    api_key: str | None = None
    """The API keys that clients may use. Prefer SHARDMESH_API_KEY, with commas between keys."""
    allowed_origins: str = ""
    """Origins that may call the API (CORS), such as https://a.example,https://b.example or *."""
    allowed_media_domains: str = ""
    """The only hosts whose images the router fetches, such as a.example,b.example:8443."""
    ssl_certfile: Path | None = None
    """A certificate in PEM format. Both ports then accept only TLS."""
    ssl_keyfile: Path | None = None
    """The certificate's private key, unless it is in the same file."""
    ssl_client_ca: Path | None = None
    """Require a client certificate that this CA has signed."""
    recovery_timeout: float = 120
    """Seconds that an interrupted request may wait for a group."""
    drain_timeout: float = 20
    """Seconds that open requests get to finish after SIGTERM."""
    timeout_keep_alive: float = 75
    """Seconds that an idle HTTP connection stays open. Keep it above a proxy's own idle time."""
    root_path: str = ""
    """The path under which a proxy serves the router, such as /llm."""
    log_requests: bool = True
    """Log a line for each request that ends, with its ids and times but none of its text."""
    trust_request_chat_template: bool = False
    """Let a request bring its own chat template, which is a program that the router runs."""

    def check(self) -> None:
        problems = Problems()
        for key in self.api_keys():
            problems.attempt(check_api_key, key)
        if odd := [host for host in self.image_hosts() if re.search(r"[/*@]", host)]:
            problems.append(f"--allowed-media-domains takes HOST or HOST:PORT, not {odd[0]!r}.")
        if (self.ssl_keyfile or self.ssl_client_ca) and not self.ssl_certfile:
            problems.append("--ssl-keyfile and --ssl-client-ca need --ssl-certfile.")
        problems.attempt(require_range, "--recovery-timeout", self.recovery_timeout, 0, 86_400)
        problems.attempt(require_range, "--drain-timeout", self.drain_timeout, 0, 86_400)
        problems.attempt(require_range, "--timeout-keep-alive", self.timeout_keep_alive, 0, 86_400)
        if not re.fullmatch(r"(/[\w.~-]+)*/?", self.root_path, re.ASCII):
            problems.append(f"--root-path must be a path like /llm, not {self.root_path!r}.")
        problems.attempt(self.addresses)
        problems.raise_all()

    def api_keys(self) -> list[str]:
        return [] if self.api_key is None else [key.strip() for key in self.api_key.split(",")]

    def origins(self) -> list[str]:
        return [origin.rstrip("/") for origin in _items(self.allowed_origins)]

    def image_hosts(self) -> list[str]:
        return _items(self.allowed_media_domains)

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
    """Compute threads per rank. Default: the usable cores, divided among the host's ranks."""

    def check(self) -> None:
        require_count("--threads-per-rank", self.threads_per_rank)


def check_all(*groups: EngineSettings | RouterFlags | DeviceFlags) -> None:
    problems = Problems()
    for group in groups:
        problems.attempt(group.check)
    problems.raise_all()


def client_identity(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if key and not certificate:
        raise OperatorError("--ssl-client-keyfile needs --ssl-client-certfile.")
    return (certificate, key or certificate) if certificate else None


def _items(text: str) -> list[str]:
    """vLLM takes a JSON list, so that works too."""
    # An IPv6 address has brackets of its own.
    if not re.match(r"\s*\[[0-9a-f]*:[0-9a-f:]*\]", text):
        text = text.strip().removeprefix("[").removesuffix("]")
    return re.findall(r"[^\s,\"']+", text)


def check_api_key(key: str | None) -> None:
    if key is not None and not is_api_key(key):
        raise OperatorError(
            "--api-key must be printable ASCII, not empty, with no space around it."
        )


def require_count(flag: str, value: int | None) -> None:
    require_range(flag, value, 1, 1024)


def as_arguments(flags: EngineSettings | RouterFlags | DeviceFlags) -> list[str]:
    """The command line that gives a child process the same flags. Anyone can read it, so no key."""
    return [
        f"--{field.name.replace('_', '-')}={value}"
        for field in fields(flags)
        if (value := getattr(flags, field.name)) != field.default and field.name != "api_key"
    ]
