"""What every request passes first: the key check, and the limits on its body."""

import asyncio
import hashlib
import hmac
import io
import re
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
EXPERT_LOAD = "/expert_load"  # it changes no reply, so a server that has no keys at all shows it to anyone
OPERATOR_PATHS = ("/reset_prefix_cache", "/start_profile", "/stop_profile", EXPERT_LOAD)
OPERATOR = "key/operator"
PLAIN_NAME, MOST_NAMES = re.compile(r"[\w.@-]{0,64}", re.ASCII), 10_000  # of the accounts that only paths name


class Keys:
    def __init__(self, keys: Iterable[str], operator_keys: Iterable[str] | None = None) -> None:
        """Each is KEY, for any account, or ACCOUNT:KEY. With none, every request passes, but for an operator's.

        A router has None for `operator_keys`, as it has no such routes.
        """
        self._operators, self._is_replica = [key.encode() for key in operator_keys or ()], operator_keys is not None
        if not all(key and key == key.strip() for key in self._operators):
            raise ValueError("--operator-key must not be empty, or begin or end with a space")
        self._names = {_digest(OPERATOR): OPERATOR}
        self._accounts: list[tuple[bytes, str]] = []
        for number, item in enumerate(keys, 1):
            account, _, key = item.rpartition(":")
            if not key or key != key.strip():
                raise ValueError("--api-key must not be empty, or begin or end with a space")
            self._accounts.append((key.encode(), account))
            self._names[_digest(account or _own_account(key.encode()))] = account or f"key/{number}"

    def __bool__(self) -> bool:
        return bool(self._accounts)

    def admit(self, authorization: str, path: str) -> str | ApiError:
        """The account that the request acts for: the one in its path, or else its key's."""
        named = path.removeprefix(f"{WORKERS_PREFIX}accounts/").partition("/")[0]  # empty on other routes
        scheme, _, given = authorization.encode("latin-1").partition(b" ")
        is_open = path == EXPERT_LOAD and self._is_replica and not (self._accounts or self._operators)
        if path in OPERATOR_PATHS and not is_open:
            return self._admit_operator(given.strip() if scheme.lower() == b"bearer" else b"")
        if not self._accounts or path in OPEN_PATHS:
            return named
        accounts = {account for key, account in self._accounts if hmac.compare_digest(key, given.strip())}
        if scheme.lower() != b"bearer" or not accounts:
            return ApiError(401, "Send a valid key, as `Authorization: Bearer KEY`.", code="invalid_api_key")
        if named and not accounts & {named, ""}:
            return ApiError(403, "This key belongs to another account.")
        return named or min(accounts) or _own_account(given.strip())

    def identify(self, account: str) -> str:
        """The digest under which its pages, batches and responses are kept."""
        digest = _digest(account)
        if len(self._names) < MOST_NAMES and PLAIN_NAME.fullmatch(account):
            self._names[digest] = account
        return digest

    def name_of(self, digest: str) -> str:
        """For logs and metrics, where nothing may tell of a key."""
        return self._names.get(digest, f"sha256/{digest[:12]}")

    def _admit_operator(self, given: bytes) -> str | ApiError:
        if not self._operators:
            return ApiError(403, "Send this route straight to a replica that was started with an --operator-key.")
        if any(hmac.compare_digest(key, given) for key in self._operators):
            return OPERATOR
        return ApiError(403 if given else 401, "This route needs an --operator-key, as a bearer key.")


def _own_account(key: bytes) -> str:
    """A key without an account is one in itself. No path can name that one, as it has a slash."""
    return f"key/{hashlib.sha256(key).hexdigest()[:32]}"


def _digest(account: str) -> str:
    return hashlib.sha256(account.encode(errors="surrogatepass")).hexdigest()  # a path can hold any text at all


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
        if isinstance(account, str):
            scope["account"] = self._keys.identify(account)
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
