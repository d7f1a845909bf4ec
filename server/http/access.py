"""Gives every HTTP request an id and a record. The id is in its response, and in each line that is logged for it."""

import re
import uuid
from collections.abc import Awaitable

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import journal
from .errors import as_api_error
from .observer import Observer
from .record import Record

ID = re.compile(rb"[\w.:-]{1,128}")
TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,200})?")
HEADERS = (b"x-request-id", b"request-id", b"cf-ai-req-id")  # where OpenAI's, Anthropic's and Cloudflare's clients look


def observed(app: ASGIApp, observer: Observer) -> ASGIApp:
    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        given = dict(scope["headers"])
        id = given[HEADERS[0]] if ID.fullmatch(given.get(HEADERS[0], b"")) else uuid.uuid4().hex.encode()
        record, is_whole = Record(id.decode(), scope["method"][:20], scope["path"], is_http=True), False

        def send_with_id(message: Message) -> Awaitable[None]:  # no coroutine, as it runs for every token
            nonlocal is_whole
            if message["type"] != "http.response.start":
                is_whole = not message.get("more_body")
                return send(message)
            record.status, headers = message["status"], [each for each in message["headers"] if each[0] not in HEADERS]
            if scope.get("ticket") and journal.HEADER.encode() not in dict(headers):
                headers.append((journal.HEADER.encode(), msgspec.json.encode(record.summary)))
            return send({**message, "headers": headers + [(name, id) for name in HEADERS]})

        with observer.watching(record, _trace_headers(given)):
            own = {HEADERS[0]: id} | ({b"traceparent": record.traceparent.encode()} if record.traceparent else {})
            scope["headers"] = [*(header for header in scope["headers"] if header[0] not in own), *own.items()]
            try:
                await app(scope, receive, send_with_id)
            except Exception as error:  # Starlette raises again what it has answered. Hypercorn ends any other with 500
                if not record.summary.error_status:
                    as_api_error(error).note()
            finally:
                record.account = scope.get("account")
                if not is_whole and not record.summary.error_status:
                    record.summary.ended = "client_left"

    return wrapped


def _trace_headers(given: dict[bytes, bytes]) -> dict[str, str]:
    if not TRACEPARENT.fullmatch(parent := given.get(b"traceparent", b"")):
        return {}
    return {"traceparent": parent.decode(), "tracestate": given.get(b"tracestate", b"").decode("latin-1")}
