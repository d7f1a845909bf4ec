"""The router's own four routes. Every other one is the replicas'."""

import re

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ... import __version__
from ..http.access import with_ids
from ..http.auth import AuthMiddleware, Keys
from ..http.errors import ApiError, json_response
from .metrics import Metrics
from .proxy import Proxy

TARGET = re.compile(rb"/[!-~]*")


def create_app(proxy: Proxy, keys: Keys) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        handler = _choose(proxy, scope) if scope["type"] == "http" else Router()  # for lifespans and WebSockets
        await handler(scope, receive, send)

    return with_ids(AuthMiddleware(app, keys))


def _choose(proxy: Proxy, scope: Scope) -> ASGIApp:
    path = scope["path"]
    if path == "/health":
        return json_response({"status": "ok"})
    if path == "/version":
        return json_response({"version": __version__})
    if path == "/metrics":
        return Response(
            generate_latest(Metrics([proxy.pool, proxy.prefill], proxy.fleet)), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )
    if not TARGET.fullmatch(scope["raw_path"] + scope["query_string"]):
        return ApiError(400, "The request's target must be a path, in printable ASCII.").response(path)
    if refusal := proxy.refusal():
        return refusal.response(path)
    return json_response({"status": "ready"}) if path == "/ready" else proxy
