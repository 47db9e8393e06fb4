"""Any server with OpenAI's completions or chat completions, as a stream of events."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from shardmesh_cli.bench.endpoint import (
    FIRST_CONTACT_SECONDS,
    Counts,
    Endpoint,
    EndpointFlags,
    RequestFailed,
)
from shardmesh_cli.bench.traffic import Request
from shardmesh_common.errors import OperatorError

_SMALLEST_VOCABULARY = 256  # the API does not tell a model's
_MAX_BYTES = 2**22  # of a reply that is not a stream
_TEXT_FIELDS = ("text", "content", "reasoning", "reasoning_content", "tool_calls")


class _Server:
    def __init__(self, session: aiohttp.ClientSession, url: URL, flags: EndpointFlags) -> None:
        self._session, self._flags = session, flags
        self._is_chat = flags.protocol() == "openai-chat"
        self._root = str(url).rstrip("/").removesuffix("/v1")
        route = flags.endpoint or ("v1/chat/completions" if self._is_chat else "v1/completions")
        self.name = f"{self._root}/{route.lstrip('/')}"
        self.model = flags.model_name
        takes_ids = not (self._is_chat or flags.text_prompts)
        self.vocab_size = flags.vocab_size or _SMALLEST_VOCABULARY if takes_ids else None

    async def find_model(self) -> None:
        url = f"{self._root}/v1/models"
        try:
            async with asyncio.timeout(FIRST_CONTACT_SECONDS), self._asking(url, None) as reply:
                listed = json.loads(await _content(reply))["data"]
                able = [one for one in listed if one.get("task", "generate") == "generate"]
                self.model = str((able or listed)[0]["id"])
        except (RequestFailed, TimeoutError) as error:
            raise OperatorError(
                f"{url} lists no model: {str(error).rstrip('.') or 'it does not answer'}. "
                "Check --base-url, or name the model with --model."
            ) from None

    async def stream(self, request: Request) -> AsyncGenerator[Counts | None, None]:
        has_begun = is_whole = False
        async with self._asking(self.name, self._body(request)) as reply:
            async for line in reply.content:
                if not line.startswith(b"data:"):
                    continue
                if (data := line[5:].strip()) == b"[DONE]":
                    is_whole = True
                    continue  # to the end, so that the connection can be used again
                event = json.loads(data)
                if event.get("error"):
                    raise RequestFailed(_message(data))
                for choice in event.get("choices") or ():
                    part = choice.get("delta") or choice
                    is_last = bool(choice.get("finish_reason"))
                    is_whole |= is_last
                    # Without text, a chat's opening holds no token, nor does a bare ending.
                    is_frame = has_begun if is_last else bool(part.get("role"))
                    if not is_frame or any(map(part.get, _TEXT_FIELDS)):
                        has_begun = True
                        yield None
                if used := event.get("usage"):
                    cached = (used.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                    yield Counts(
                        int(used["prompt_tokens"]), int(used["completion_tokens"]), int(cached)
                    )
        if not is_whole:
            raise RequestFailed("The reply is not an event stream, or broke off before its end.")

    def _body(self, request: Request) -> dict[str, Any]:
        body = {
            "model": self.model,
            "max_tokens": request.output_len,
            "temperature": self._flags.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self._flags.ignore_eos:
            body["ignore_eos"] = True
        if self._is_chat:
            return body | {"messages": [{"role": "user", "content": request.prompt}]}
        return body | {"prompt": request.prompt}

    @contextlib.asynccontextmanager
    async def _asking(self, url: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        """Whatever goes wrong with the call, or in reading its reply, becomes RequestFailed."""
        method = "POST" if body else "GET"
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    fix = " Give the key with --api-key." if reply.status == 401 else ""
                    raise RequestFailed(
                        f"HTTP {reply.status}: {_message(await _content(reply))}{fix}"
                    )
                yield reply
        except aiohttp.ClientSSLError as error:
            raise RequestFailed(f"{error}. Check --tls and --ssl-ca-certs.") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
            raise RequestFailed(f"{type(error).__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise RequestFailed("The reply is not in OpenAI's format.") from None


async def _content(reply: aiohttp.ClientResponse) -> bytes:
    try:
        return await reply.content.readexactly(_MAX_BYTES)
    except asyncio.IncompleteReadError as ended:
        return ended.partial


def _message(content: bytes) -> str:
    try:
        return str(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return content.decode(errors="replace")


def _parsed(text: str) -> URL:
    with contextlib.suppress(ValueError):
        url = URL(text)
        has_extras = url.user or url.password or url.query_string or url.fragment
        if url.scheme in ("http", "https") and url.host and not has_extras:
            return url
    # The URL may hold a secret, so it is not repeated.
    raise OperatorError("--base-url must be like http://127.0.0.1:8000. A key goes in --api-key.")


@contextlib.asynccontextmanager
async def connected(flags: EndpointFlags) -> AsyncIterator[Endpoint]:
    url, authorities = _parsed(flags.url()), flags.ssl_ca_certs
    try:
        trust = ssl.create_default_context(cafile=authorities.expanduser()) if authorities else True
    except OSError as error:
        raise OperatorError(f"Cannot use --ssl-ca-certs {authorities}: {error.strerror}.") from None
    async with aiohttp.ClientSession(
        # The load bounds the connections and each request's time. An idle connection is dropped
        # before servers do so, at 5 s, since a request that met such a closing would fail.
        connector=aiohttp.TCPConnector(limit=0, ssl=trust, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {flags.api_key}"} if flags.api_key else None,
        skip_auto_headers=["Accept-Encoding"],  # compression holds tokens back
    ) as session:
        server = _Server(session, url, flags)
        if not server.model:
            await server.find_model()
        yield server
