"""The router's own four routes. Every other one is the replicas'."""

import re

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ... import __version__
from ..http.access import observed
from ..http.auth import AuthMiddleware, Keys
from ..http.errors import ApiError, json_response
from ..http.observer import Observer
from .metrics import Metrics
from .proxy import Proxy

TARGET = re.compile(rb"/[!-~]*")


def create_app(proxy: Proxy, keys: Keys, observer: Observer) -> ASGIApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        handler = (
            _choose(proxy, observer, scope) if scope["type"] == "http" else Router()
        )  # for lifespans and WebSockets
        await handler(scope, receive, send)

    return observed(AuthMiddleware(app, keys), observer)


def _choose(proxy: Proxy, observer: Observer, scope: Scope) -> ASGIApp:
    path = scope["path"]
    if path == "/health":
        return json_response({"status": "ok"})
    if path == "/version":
        return json_response({"version": __version__})
    if path == "/metrics":
        own = Metrics([proxy.pool, proxy.prefill], proxy.fleet, not proxy.refusal())
        text = generate_latest(own) + generate_latest(observer.metrics)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
    if not TARGET.fullmatch(scope["raw_path"] + scope["query_string"]):
        return ApiError(400, "The request's target must be a path, in printable ASCII.").response(path)
    if refusal := proxy.refusal():
        return refusal.response(path)
    return json_response({"status": "ready"}) if path == "/ready" else proxy
