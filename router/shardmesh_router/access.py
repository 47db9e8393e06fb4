"""Who may call the router, and how the way there is protected."""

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
    api_key: str | None
    allowed_origins: list[str]
    certificate: Path | None
    private_key: Path | None

    def require_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self.api_key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(os.fsencode(given.strip()), os.fsencode(self.api_key))
        ):
            raise Unauthenticated("The API key is missing or wrong. Send it as a bearer token.")

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not self.certificate:
            return None
        key = self.private_key or self.certificate
        try:  # gRPC would only say that it cannot listen
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, key, "")
        except OSError as error:
            raise OperatorError(
                f"Cannot use {self.certificate} with the key in {key}: {error.strerror}. Give "
                "--ssl-certfile and --ssl-keyfile a matching pair in PEM, with no password."
            ) from None
        return grpc.ssl_server_credentials([(key.read_bytes(), self.certificate.read_bytes())])
