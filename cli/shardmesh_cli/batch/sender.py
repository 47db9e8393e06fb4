"""Sends rows to a router, many at a time, and gives their replies back in order."""

import collections
import contextlib
import http.client
import json
import logging
import queue
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from shardmesh_cli.batch.rows import Json, Row
from shardmesh_common.errors import OperatorError

_log = logging.getLogger(__name__)
_OUTAGE_SECONDS = 300
_HEALTH_SECONDS = 5
_TRIES = 5
# Rows are written in order, so this many for each thread may wait behind a slow one.
_ROWS_AHEAD = 16
_RESUME = "Run the same command to resume."
_BROKEN = (OSError, http.client.HTTPException)

Reply = tuple[int, Any]


class Router:
    def __init__(
        self,
        url: str,
        api_key: str | None,
        authorities: Path | None,
        identity: tuple[Path, Path] | None = None,
    ) -> None:
        try:
            scheme = "https" if identity else "http"
            parts = urlsplit(url.strip() if "//" in url else f"{scheme}://{url.strip()}")
            self._address = parts.hostname or "", parts.port
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise OperatorError(f"--base-url must be like http://127.0.0.1:8000, not {url!r}.")
        try:
            is_secure = parts.scheme == "https"
            self._tls = ssl.create_default_context(cafile=authorities) if is_secure else None
        except OSError as error:
            raise OperatorError(f"--ssl-ca-certs {authorities}: {error.strerror}.") from None
        if identity:
            if not self._tls:
                raise OperatorError("--ssl-client-certfile needs a --base-url with https://.")
            try:
                self._tls.load_cert_chain(*identity, password="")
            except OSError as error:
                raise OperatorError(
                    f"Cannot use {identity[0]} with the key in {identity[1]}: {error.strerror}. "
                    "Give a matching pair in PEM, with no password."
                ) from None
        self.name = parts.netloc.rpartition("@")[2]
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def connect(self, timeout: float | None) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(*self._address, timeout=timeout, context=self._tls)
        return http.client.HTTPConnection(*self._address, timeout=timeout)

    def ask(self, connection: http.client.HTTPConnection, path: str, body: Json | None) -> Reply:
        """The status is 0 if no router answered."""
        try:
            data = None if body is None else json.dumps(body).encode()
            connection.request("POST" if data else "GET", self._prefix + path, data, self._headers)
            response = connection.getresponse()
            if isinstance(reply := json.loads(response.read()), dict):
                return response.status, reply
            raise ValueError("its reply is not a JSON object")
        except (*_BROKEN, ValueError) as error:
            connection.close()
            return 0, _failure(f"No router answers at {self.name}: {error}.", "unavailable")

    def require_model(self, name: str) -> None:
        """Or every row would get the same error."""
        with contextlib.closing(self.connect(_HEALTH_SECONDS)) as connection:
            reply = self.ask(connection, f"/v1/models/{quote(name)}", None)
        if reply[0] == 404:
            raise OperatorError(f"{self.name} does not serve {name}. {_reason(reply)}")

    def health(self) -> Reply:
        with contextlib.closing(self.connect(_HEALTH_SECONDS)) as connection:
            return self.ask(connection, "/health", None)


class Sender:
    def __init__(self, router: Router, threads: int) -> None:
        self._router = router
        self._threads = threads
        self._jobs: queue.SimpleQueue[tuple[Row, Future[Reply]]] = queue.SimpleQueue()
        self._is_serving = threading.Event()
        self._served_at = time.monotonic()
        self._was_healthy = True

    def replies(self, rows: Iterator[Row]) -> Iterator[tuple[Row, Reply]]:
        if (first := self._router.health())[0] not in (200, 503):
            fix = "Name the router's HTTP port with --base-url, or a model to run with --model."
            raise OperatorError(f"{_reason(first)} {fix}")
        self._note(first)
        window: collections.deque[tuple[Row, Future[Reply]]] = collections.deque()
        for count, row in enumerate(rows):
            if count < self._threads:
                threading.Thread(target=self._work, daemon=True).start()
            window.append((row, Future()))
            self._jobs.put(window[-1])
            while window and (len(window) >= _ROWS_AHEAD * self._threads or window[0][1].done()):
                yield self._await(*window.popleft())
        while window:
            yield self._await(*window.popleft())

    def _await(self, row: Row, reply: Future[Reply]) -> tuple[Row, Reply]:
        """A row may take as long as it needs while the router says that it is serving."""
        while not wait([reply], 1).done:
            self._note(self._router.health())
        self._served_at = time.monotonic()
        return row, reply.result()

    def _note(self, health: Reply) -> None:
        is_news, self._was_healthy = self._was_healthy, health[0] == 200
        if health[0] == 200:
            self._served_at = time.monotonic()
            self._is_serving.set()
            return
        self._is_serving.clear()
        if time.monotonic() - self._served_at > _OUTAGE_SECONDS:
            raise OperatorError(f"{_reason(health)} {_RESUME}")
        if is_news:
            _log.warning("Waiting up to %d s for the router. %s", _OUTAGE_SECONDS, _reason(health))

    def _work(self) -> None:
        connection = self._router.connect(None)  # the health checks bound its waits
        while True:
            row, reply = self._jobs.get()
            try:
                reply.set_result(self._send(connection, row))
            except Exception as error:
                reply.set_exception(error)

    def _send(self, connection: http.client.HTTPConnection, row: Row) -> Reply:
        """A row gets an error only if it is to blame, or was there at every one of many faults."""
        if row.kept:
            return 0, {}
        if row.fault:
            return 0, _failure(row.fault, "invalid_request_error")
        faults, give_up_at = 0, time.monotonic() + _OUTAGE_SECONDS
        while True:
            self._is_serving.wait()
            status, _ = reply = self._router.ask(connection, row.path, row.body)
            if status == 401:
                raise OperatorError(f"{_reason(reply)} Give it with --api-key.")
            if status == 429:
                if time.monotonic() > give_up_at:
                    raise OperatorError(f"{_reason(reply)} {_RESUME}")
                time.sleep(1)
            elif 0 < status < 500 or (faults := faults + 1) == _TRIES:
                return reply
            elif faults > 1 or status:  # else an idle connection was closed
                self._is_serving.clear()


def _failure(message: str, kind: str) -> Json:
    return {"error": {"message": message, "type": kind}}


def _reason(reply: Reply) -> str:
    status, body = reply
    error = body.get("error")
    return str(error.get("message")) if isinstance(error, dict) else f"It answered HTTP {status}."
