"""Sends a stream to its client, whole or as server-sent events, and ends it if the client goes."""

import asyncio
from dataclasses import dataclass

import msgspec
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from ..chat.generation import join
from .dialect import Json, Reply
from .errors import as_api_error, json_response
from .service import Service, Stream

KEEP_ALIVE_SECONDS = 15.0
SEND_SECONDS = 60.0  # a client that reads nothing for this long has left
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class Responder:
    service: Service
    stream: Stream
    reply: Reply
    streamed: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(SEND_SECONDS):
                await send(message)

        watcher = asyncio.create_task(self._watch(receive))
        try:
            await self.stream.wait_for_ranks()
            if self.streamed:
                await self._send_events(send_in_time)
            else:
                await self._send_whole(scope, receive, send)
        except (ClientDisconnect, TimeoutError):
            pass
        finally:
            watcher.cancel()
            self.service.close(self.stream)

    @property
    def _headers(self) -> list[tuple[bytes, bytes]]:
        return [(b"x-ascua-rank", ",".join(map(str, sorted(set(self.stream.ranks)))).encode())]

    async def _watch(self, receive: Receive) -> None:
        """The server does not cancel a handler whose client has left."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self.service.close(self.stream)
        self.stream.put(ClientDisconnect())

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = []
        while not self.stream.is_over:
            pieces += await self.stream.take()
        response = await asyncio.to_thread(lambda: json_response(self.reply.whole(join(pieces))))
        response.raw_headers += self._headers
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS + self._headers})
        opening = self.reply.first_events()
        try:
            while not self.stream.is_over:
                pieces = await self.stream.take(KEEP_ALIVE_SECONDS)
                events = [self.reply.event(piece) for piece in pieces]
                if events:  # load tools time the first event, so none goes out ahead of the first token
                    events, opening = opening + events, []
                body = _encode(events) or b": keep-alive\n\n"
                await send({"type": "http.response.body", "body": body, "more_body": True})
            ending = _encode(self.reply.last_events()) + b"data: [DONE]\n\n"
        except (ClientDisconnect, TimeoutError):
            raise
        except Exception as error:
            ending = _encode([as_api_error(error).body()])  # some clients notice only that [DONE] is missing
        await send({"type": "http.response.body", "body": ending})


def _encode(events: list[Json]) -> bytes:
    return b"".join(b"data: " + msgspec.json.encode(event) + b"\n\n" for event in events)
