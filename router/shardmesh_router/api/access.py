"""Who may call the router, and how the way there is protected."""

import hashlib
import hmac
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import grpc

from shardmesh_common.errors import OperatorError
from shardmesh_router.errors import Unauthenticated


@dataclass(frozen=True)
class Access:
    api_keys: list[str]
    allowed_origins: list[str]
    certificate: Path | None
    private_key: Path | None
    client_authority: Path | None

    def client_of(self, headers: Mapping[str, str]) -> int:
        """A number for the caller's key, which every router gives alike."""
        if not self.api_keys:
            return 0
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for given in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(given.strip())  # so that not even a key's length shows in the time
            if sum(hmac.compare_digest(digest, _digest(key)) for key in self.api_keys):
                return int.from_bytes(digest[:4])
        raise Unauthenticated("The API key is missing or wrong. Send it as a bearer token.")

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not self.certificate:
            return None
        key, context = self.private_key or self.certificate, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:  # gRPC would only say that it cannot listen
            context.load_cert_chain(self.certificate, key, "")
        except OSError as error:
            raise OperatorError(
                f"Cannot use {self.certificate} with the key in {key}: {error.strerror}. Give "
                "--ssl-certfile and --ssl-keyfile a matching pair in PEM, with no password."
            ) from None
        pairs = [(key.read_bytes(), self.certificate.read_bytes())]
        if not (authority := self.client_authority):
            return grpc.ssl_server_credentials(pairs)
        try:
            context.load_verify_locations(authority)
        except OSError as error:
            raise OperatorError(f"--ssl-client-ca {authority}: {error.strerror}.") from None
        return grpc.ssl_server_credentials(pairs, authority.read_bytes(), require_client_auth=True)


def _digest(key: str) -> bytes:
    return hashlib.sha256(os.fsencode(key)).digest()
