"""One request to one replica, and its reply."""

import contextlib
import ssl
import time

import aiohttp
import msgspec
from starlette.types import Scope
from yarl import URL

from ..http.journal import DRAINING, ENDED, HEADER, VERSION
from ..http.pieces import in_pieces
from ..http.record import Summary
from .events import FAILURE, WholeEvents, after_preamble
from .headers import for_client, for_replica
from .journal import Journal, NotedEvents
from .replica import Replica

CONNECT_SECONDS = 5.0
QUIET_SECONDS = 4 * 3600.0  # a replica that answers its probes may be writing a very long reply that is not streamed
HELD_BYTES = 8 * 2**20  # a reply of known length is read this far before any of it goes out

NotReached = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
Lost = (aiohttp.ClientError, OSError)


def open_http(tls: ssl.SSLContext | None) -> aiohttp.ClientSession:
    """A client that adds, remembers and decodes nothing. With 500 streams, httpx takes three times the CPU."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=QUIET_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        auto_decompress=False,
        trust_env=False,
        read_bufsize=2**16,
    )


class Reply:
    def __init__(self, response: aiohttp.ClientResponse, replica: Replica) -> None:
        self.status, self.headers = response.status, for_client(response.raw_headers, replica.address)
        self.is_events = response.content_type == "text/event-stream" and "content-encoding" not in response.headers
        self.notes = NotedEvents() if self.is_events and response.headers.get(HEADER) == VERSION else None
        self.opening = b""
        self.has_content = not self.is_events  # more than a preamble has been read
        self.failure = b""  # the error event that came in place of that, or that another replica may make good
        self._response, self.replica, self._events = response, replica, self.notes or WholeEvents()
        replica.responses.add(response)

    @property
    def is_refusal(self) -> bool:
        """A stream that fails before its first token becomes one."""
        return self.status in (429, 503) or bool(self.failure)

    @property
    def is_draining(self) -> bool:
        return self.notes is not None and self.notes.state == DRAINING

    @property
    def summary(self) -> Summary | None:
        """What its replica has said of the request, once it has ended. One of an older release says nothing."""
        said = self.notes.summary if self.notes else self._response.headers.get(HEADER, "")
        with contextlib.suppress(ValueError):
            return msgspec.json.decode(said, type=Summary)

    async def read_opening(self) -> None:
        """As much as can be held without delaying the client. Until then, another replica may start afresh."""
        self.opening = await self.read()
        is_whole = self._response.content_length is not None or self._response.content_type == "application/json"
        flows = not self.is_refusal and (self.is_events or not is_whole)
        opening = bytearray(self.opening)
        while not flows and len(opening) < HELD_BYTES and (chunk := await self.read()):
            opening += chunk
        self.opening = bytes(opening)

    async def read(self) -> bytes:
        """All that has arrived, in whole events if it is a stream of them. Empty at the end."""
        while chunk := await self._read_chunk():
            self.replica.heard = time.monotonic()
            if chunk := self._events.add(chunk) if self.is_events else chunk:
                if not self.has_content and (content := after_preamble(chunk)):
                    self.failure = content if FAILURE.match(content) else b""
                    self.has_content = not self.failure
                return chunk
        rest, self._events.rest = bytes(self._events.rest), bytearray()
        if not self.notes or self.notes.state == ENDED or self.failure:
            return rest
        if not FAILURE.match(rest):
            raise aiohttp.ClientPayloadError("The stream has no end.")
        self.failure = rest
        return b""

    def close(self) -> None:
        """Before the end, this closes the connection, which tells the replica to stop."""
        self.replica.responses.discard(self._response)
        self._response.release()

    async def _read_chunk(self) -> bytes:
        try:
            return await self._response.content.readany()
        except Lost:
            if self.notes and self.notes.state == ENDED:
                return b""
            raise


async def ask(http: aiohttp.ClientSession, replica: Replica, scope: Scope, journal: Journal) -> Reply:
    """The caller must close the reply. Raises one of `Lost`."""
    path, query = scope["raw_path"].decode(), scope["query_string"].decode()
    url = URL.build(scheme=replica.scheme, authority=replica.address, path=path, query_string=query, encoded=True)
    body, headers = (
        b"".join([journal.entries, scope["body"]]) if journal.entries else scope["body"],
        for_replica(scope["headers"]),
    )
    if body:
        headers += [("content-length", str(len(body))), *journal.ticket.headers()]
    async with replica.visit():
        data = in_pieces(body) if body else None
        response = await http.request(
            scope["method"], url, headers=headers, data=data, allow_redirects=False, server_hostname=replica.tls_name
        )
    reply = Reply(response, replica)
    try:
        await reply.read_opening()
    except BaseException:
        reply.close()
        raise
    return reply
