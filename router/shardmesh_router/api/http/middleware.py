"""What every HTTP request passes through before its route."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shardmesh_router.api.access import Access
from shardmesh_router.api.anthropic.replies import MessageReply
from shardmesh_router.api.http.reply import Reply
from shardmesh_router.api.http.sending import error_response
from shardmesh_router.api.responses.replies import ResponseReply
from shardmesh_router.errors import RequestError
from shardmesh_router.request import REQUEST_ID_HEADER, client_request_id
from shardmesh_router.telemetry.monitoring import OPEN_PATHS, route_of

DOCS_FILES = "/docs/files"
# The description of the API is the same for every router, and a browser asks for it without a key.
_OPEN_PATHS = {"/health", "/docs", "/openapi.json", *OPEN_PATHS}


def api_of(scope: Scope) -> type[Reply]:
    """It gives a route's errors their shape."""
    route = route_of(scope)
    if route.startswith("/v1/messages"):
        return MessageReply
    return ResponseReply if route.startswith("/v1/responses") else Reply


def requiring_key(app: ASGIApp, access: Access) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        target, route = app, route_of(scope)
        try:
            if route not in _OPEN_PATHS and not route.startswith(f"{DOCS_FILES}/"):
                access.client_of(Headers(scope=scope))
        except RequestError as error:
            target = error_response(error, api_of(scope))
        await target(scope, receive, send)

    return guard


def under_root_path(app: ASGIApp, root: str) -> ASGIApp:
    """Some proxies take their prefix off the path, and others leave it on."""

    async def prefixed(scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"]
        if f"{route}/".startswith(f"{root}/"):
            route = route.removeprefix(root)
        await app({**scope, "root_path": root, "path": root + route}, receive, send)

    return prefixed


def echoing_request_id(app: ASGIApp) -> ASGIApp:
    async def echo(scope: Scope, receive: Receive, send: Send) -> None:
        given = client_request_id(Headers(scope=scope))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                header = REQUEST_ID_HEADER.encode(), given.encode()
                message = {**message, "headers": [*message["headers"], header]}
            await send(message)

        await app(scope, receive, send_with_id if given else send)

    return echo
