"""What every request passes first: the key check, and the limits on its body."""

import asyncio
import hashlib
import hmac
import io
from collections.abc import Iterable

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import WORKERS_PREFIX, ApiError
from .journal import Ticket
from .page import page

MAX_BODY_BYTES, MAX_UPLOAD_BYTES = 32 * 2**20, 200 * 2**20
# A refused body is still read, or the client sees a broken pipe and not the reason. This far past the limit, it is not.
MAX_DRAINED_BYTES = 3 * MAX_BODY_BYTES
BODY_SECONDS = 120.0
OPEN_PATHS = ("/health", "/ready", "/metrics", "/version")


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        """Each is KEY, for any account, or ACCOUNT:KEY. With none, every request passes."""
        self._accounts: list[tuple[bytes, str]] = []
        for item in keys:
            account, _, key = item.rpartition(":")
            if not key or key != key.strip():
                raise ValueError("--api-key must not be empty, or begin or end with a space")
            self._accounts.append((key.encode(), account))

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def admit(self, authorization: str, path: str) -> str | ApiError:
        """The account that the request acts for: the one in its path, or else its key's."""
        named = path.removeprefix(f"{WORKERS_PREFIX}accounts/").partition("/")[0]  # empty on other routes
        if not self._accounts or path in OPEN_PATHS:
            return named
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        accounts = {account for key, account in self._accounts if hmac.compare_digest(key, given.strip())}
        if scheme.lower() != b"bearer" or not accounts:
            return ApiError(401, "Send a valid key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
        if named and not accounts & {named, ""}:
            return ApiError(403, "This key belongs to another account.")
        # A key without an account is one in itself. No path can name that one, as it has a slash.
        return named or min(accounts) or f"key/{hashlib.sha256(given.strip()).hexdigest()[:32]}"


class AuthMiddleware:
    """Fills scope["body"] and scope["account"]. Plain ASGI: Starlette's middleware halves the rate of streaming."""

    def __init__(self, app: ASGIApp, keys: Keys, *, takes_tickets: bool = False) -> None:
        """A replica takes a router's: scope["ticket"], and scope["journal"], which has a limit of its own."""
        self._app, self._keys, self._takes_tickets = app, keys, takes_tickets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        keys = request.headers.get("authorization", ""), f"Bearer {request.headers.get('x-api-key', '')}"
        account = self._keys.admit(keys[0], scope["path"])
        if isinstance(account, ApiError) and "x-api-key" in request.headers:  # as Anthropic's clients send it
            account = self._keys.admit(keys[1], scope["path"])
        refusal = account if isinstance(account, ApiError) else None
        if isinstance(account, str):  # a path can hold any text at all
            scope["account"] = hashlib.sha256(account.encode(errors="surrogatepass")).hexdigest()
        most = MAX_UPLOAD_BYTES if scope["path"].endswith("/v1/files") else MAX_BODY_BYTES
        ticket = Ticket.read(request.headers) if self._takes_tickets else None
        ahead, body = ticket.journal_bytes if ticket else 0, None
        try:
            async with asyncio.timeout(BODY_SECONDS):
                body = await _read(request, keep=0 if refusal else ahead + most)
        except ClientDisconnect:
            return None
        except TimeoutError:
            refusal = refusal or ApiError(408, f"The request's body did not arrive within {BODY_SECONDS:.0f} seconds.")
        if not refusal and body is not None:
            scope.update(ticket=ticket, journal=body[:ahead], body=body[ahead:])
            del body  # so that a route can free it
            return await self._app(scope, receive, send)
        refusal = refusal or ApiError(413, f"The request's body is over the limit of {most // 2**20} MiB.")
        # A browser can send a key only once the page has asked for it.
        response = page(401) if (refusal.status, scope["path"]) == (401, "/") else refusal.response(scope["path"])
        await asyncio.gather(response(scope, receive, send), _discard(receive))


async def _discard(receive: Receive) -> None:
    """Until the response has ended, which in Hypercorn it cannot while pieces of the body wait to be taken."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read(request: Request, keep: int) -> bytes | None:
    """None if the body is longer than `keep`."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > keep + MAX_DRAINED_BYTES:
        return None
    body, size = io.BytesIO(), 0  # which gives its bytes without a copy
    async for chunk in request.stream():
        size += len(chunk)
        if size <= keep:
            body.write(chunk)
        elif size > keep + MAX_DRAINED_BYTES:
            break
    return body.getvalue() if size <= keep else None
