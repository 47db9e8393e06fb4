"""What the load needs of a server, and the flags that say which server it is."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, get_args

from cyclopts import Parameter

from shardmesh_cli import flags
from shardmesh_cli.bench.traffic import Request
from shardmesh_common.errors import OperatorError, require_range
from shardmesh_common.network.addresses import GRPC_PORT, HTTP_PORT, LOOPBACK, Address
from shardmesh_scheduler.settings import EngineSettings, first_name

FIRST_CONTACT_SECONDS = 10
_BACKENDS = {"openai": "openai", "vllm": "openai", "openai-chat": "openai-chat", "grpc": "grpc"}


class RequestFailed(Exception):
    """It is counted under its message, and the load goes on."""


class Counts(NamedTuple):
    """A request's tokens, as the server reports them."""

    prompt: int
    output: int
    cached: int


class Endpoint(Protocol):
    name: str
    model: str
    vocab_size: int | None  # None if prompts must be text

    def stream(self, request: Request) -> AsyncGenerator[Counts | None, None]:
        """None each time that tokens arrive, and the counts if the server gives them."""


@Parameter(name="*", group="Endpoint")
@dataclass(frozen=True, kw_only=True)
class EndpointFlags:
    backend: str | None = None
    """openai (or vllm), openai-chat or grpc. Default: from --endpoint or --router, else openai."""
    base_url: str | None = None
    """An OpenAI-compatible server. Default: from --host and --port."""
    host: str = LOOPBACK
    """The server's host."""
    port: int = HTTP_PORT
    """The server's HTTP port."""
    endpoint: str | None = None
    """The route. Default: /v1/completions, or /v1/chat/completions for openai-chat."""
    router: str | None = None
    """A Shardmesh router's gRPC address, as HOST:PORT. Default: port 50051 of --host."""
    model: str = ""
    """Which model to ask. Default: the first that the server lists."""
    served_model_name: str = ""
    """Like --model, and overrides it."""
    api_key: flags.ApiKey = None
    tls: bool = False
    """Connect over TLS. --ssl-ca-certs and an https URL imply it."""
    ssl_ca_certs: flags.Authorities = None
    text_prompts: bool = False
    """Send random words, for a server that takes no token ids. Chats always send words."""
    vocab_size: int | None = None
    """Random token ids stay below this. Default: the model's over gRPC, and 256 over HTTP."""
    temperature: float = 0
    """The sampling temperature. 0 is greedy."""
    ignore_eos: bool = True
    """Ask the server to ignore end-of-text tokens. Turn it off if the server refuses that."""

    @property
    def model_name(self) -> str:
        return first_name(self.served_model_name, self.model)

    def check(self) -> None:
        flags.check_api_key(self.api_key)
        require_range("--vocab-size", self.vocab_size, 1, 2**31)
        if not 0 <= self.temperature <= 2:
            raise OperatorError(f"--temperature must be from 0 to 2, not {self.temperature}.")

    def protocol(self) -> str:
        if self.backend in _BACKENDS:
            return _BACKENDS[self.backend]
        # A config file or an environment that is shared with the mesh has the engine's --backend.
        if self.backend and self.backend not in get_args(EngineSettings.__annotations__["backend"]):
            raise OperatorError(f"--backend must be one of {', '.join(_BACKENDS)}.")
        if self.endpoint:
            return "openai-chat" if self.endpoint.endswith("chat/completions") else "openai"
        return "grpc" if self.router and not self.base_url else "openai"

    def grpc_address(self) -> str:
        if self.router:
            return str(Address.parse(self.router, "--router"))
        if self.base_url or self.port != HTTP_PORT:
            raise OperatorError("--backend grpc takes its address from --router HOST:PORT.")
        return self._on_host(GRPC_PORT)

    def url(self) -> str:
        given = (self.base_url or self._on_host(self.port)).strip()
        scheme = "https" if self.tls or self.ssl_ca_certs else "http"
        if scheme == "https" and given.lower().startswith("http:"):
            raise OperatorError("--tls and --ssl-ca-certs need a --base-url with https://.")
        return given if "//" in given else f"{scheme}://{given}"

    def _on_host(self, port: int) -> str:
        return str(Address.parse(f"{self.host}:{port}", "--host with --port").dialable())
