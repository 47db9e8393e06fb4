"""What both clients share: their arguments, channel settings, and how a call is made."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from shardmesh._errors import ShardmeshError, translated_errors
from shardmesh_common.network.addresses import GRPC_PORT, LOOPBACK
from shardmesh_common.network.channels import CHANNEL_OPTIONS
from shardmesh_common.network.credentials import API_KEY_VARIABLE, is_api_key

DEFAULT_ADDRESS = f"{LOOPBACK}:{GRPC_PORT}"
SERVICE = "shardmesh.v1.Inference"
Tls = bool | str | os.PathLike[str]
Identity = tuple[str | os.PathLike[str], str | os.PathLike[str]] | None
_MAX_RETRIES = 4  # gRPC's own limit


class BaseClient:
    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        model: str = "",
        api_key: str | None = None,
        tls: Tls = False,
        tls_identity: Identity = None,
        max_retries: int = 2,
    ) -> None:
        if not 0 <= max_retries <= _MAX_RETRIES:
            raise ValueError(f"max_retries must be from 0 to {_MAX_RETRIES}.")
        if address.lower().startswith(("http://", "https://", "grpc://", "grpcs://")):
            host = re.sub(r".*@|:\d*$", "", urlsplit(address).netloc)
            raise ValueError(
                f'Give the router\'s gRPC port as HOST:PORT, such as "{host}:{GRPC_PORT}", and '
                "tls=True for TLS. A URL with http:// is for the openai package."
            )
        key = (os.environ.get(API_KEY_VARIABLE, "") if api_key is None else api_key).strip()
        if key and not is_api_key(key):
            raise ValueError("api_key must be printable ASCII.")
        self._address = address
        self._model = model
        self._key = {"authorization": f"Bearer {key}"} if key else {}
        self._options = [*CHANNEL_OPTIONS, *_retry_options(max_retries)]
        self._credentials = _credentials(tls, tls_identity) if tls or tls_identity else None
        self._open()

    def _open(self) -> None:
        """For a client that makes its channel at once, and not at its first call."""

    def _new_channel(self, library: Any) -> Any:
        """`library` is grpc or grpc.aio."""
        if self._credentials:
            return library.secure_channel(self._address, self._credentials, self._options)
        return library.insecure_channel(self._address, self._options)

    def _send(self, method: Any, request: Any, timeout: float | None, model: str = "") -> Any:
        if hasattr(request, "model"):
            request.model = model or request.model or self._model
        metadata = dict(self._key)
        if "opentelemetry.trace" in sys.modules:  # otherwise the caller has no span
            from opentelemetry import propagate

            propagate.inject(metadata)
        headers = tuple((name.lower(), value) for name, value in metadata.items())
        return method(request, timeout=timeout, metadata=headers)

    @contextlib.contextmanager
    def _streaming(self, call: Any) -> Iterator[Any]:
        """Leaving the block cancels the call."""
        try:
            with translated_errors(self._address):
                yield call
        finally:
            call.cancel()


def watch_health(channel: grpc.Channel | grpc.aio.Channel, timeout: float) -> Any:
    stub_type: Any = HealthStub  # its published types lack Watch and asyncio channels
    request = HealthCheckRequest(service=SERVICE)
    return stub_type(channel).Watch(request, timeout=timeout, wait_for_ready=True)


def _retry_options(retries: int) -> list[tuple[str, Any]]:
    """gRPC keeps to the call's deadline, and never retries a call that has begun to answer."""
    if not retries:
        return []
    policy = {
        "maxAttempts": retries + 1,
        "initialBackoff": "0.25s",
        "maxBackoff": "4s",
        "backoffMultiplier": 3,
        "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
    }
    config = {"methodConfig": [{"name": [{"service": SERVICE}], "retryPolicy": policy}]}
    return [
        ("grpc.service_config", json.dumps(config)),
        ("grpc.per_rpc_retry_buffer_size", 8 * 2**20),
    ]


def _credentials(tls: Tls, identity: Identity) -> grpc.ChannelCredentials:
    certificate, key = map(_read_pem, identity) if identity else (None, None)
    roots = None if isinstance(tls, bool) else _read_pem(tls)
    return grpc.ssl_channel_credentials(roots, key, certificate)


def _read_pem(file: str | os.PathLike[str]) -> bytes:
    try:
        content = Path(file).expanduser().read_bytes()
    except OSError as error:
        raise ShardmeshError(f"Cannot read {file}: {error.strerror}.") from None
    if b"-----BEGIN" not in content:
        raise ShardmeshError(f"{file} is not in PEM format.")
    return content
