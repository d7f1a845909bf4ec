"""Sends a stream to its client, whole or as server-sent events, and ends it if the client goes."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..api.encoding import BLOCK_BYTES, encode_json, in_blocks
from ..api.reply import Reply
from ..chat.completion import Collector
from . import journal
from .errors import as_api_error
from .pieces import in_pieces
from .service import Service, Stream

KEEP_ALIVE_SECONDS = 15.0
SEND_SECONDS = 60.0  # a client that reads nothing for this long has left
TICKS = 15  # of a stream's clock, in the shorter of those
EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def large_response(json: bytes) -> Response:
    headers = {"content-length": str(len(json))}
    return StreamingResponse(in_pieces(json, BLOCK_BYTES), headers=headers, media_type="application/json")


@dataclass
class Responder:
    service: Service
    stream: Stream
    reply: Reply
    streamed: bool
    skipped: list[str]
    recorder: journal.Recorder | None  # for a router
    keep: Callable[[], Awaitable[None]] | None = None  # stores the reply, before its client is told that it is whole
    _has_left: bool = False
    _unheeded: float = 0  # seconds for which the clock has not woken the loop that sends events, as it is in a write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self.stream.replayed:
                await asyncio.to_thread(self.reply.skip, self.stream.replayed)
            await self.stream.wait_for_ranks()
            if self.streamed:
                await self._send_in_time(send, scope["path"])
            else:
                await self._send_whole(send)
        except (ClientDisconnect, TimeoutError):
            pass
        finally:
            watcher.cancel()
            self.service.close(self.stream)

    @property
    def _headers(self) -> list[tuple[bytes, bytes]]:
        def listed(names: Iterable[str]) -> str:
            return ",".join(quote(name[:64], errors="replace") for name in sorted(names)[:16])

        headers = {"x-ascua-rank": ",".join(map(str, sorted(set(self.stream.ranks))))}
        headers["x-ascua-skipped-tools"] = listed(self.skipped)
        headers["x-ascua-unenforced-tools"] = listed(self.stream.generation.unenforced)
        headers[journal.HEADER] = journal.VERSION if self.recorder else ""
        return [(name.encode(), value.encode()) for name, value in headers.items() if value]

    async def _watch(self, receive: Receive) -> None:
        """The server does not cancel a handler whose client has left."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self.service.close(self.stream)
        self.stream.put(ClientDisconnect())

    async def _send_whole(self, send: Send) -> None:
        collector = Collector()
        while not self.stream.is_over:
            collector.add(await self.stream.take())
        blocks = in_blocks(encode_json(self.reply.whole(collector.whole())))
        if self.keep:
            await self.keep()
        first, headers = next(blocks), [(b"content-type", b"application/json"), *self._headers]
        headers += [(b"content-length", b"%d" % len(first))] * (len(first) < BLOCK_BYTES)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, itertools.chain([first], blocks))
        await send({"type": "http.response.body"})

    async def _write(self, send: Send, blocks: Iterable[bytes]) -> bool:
        """Whether there was any."""
        block = b""
        for block in blocks:
            await send({"type": "http.response.body", "body": block, "more_body": True})
            if len(block) == BLOCK_BYTES:
                self._unheeded = 0
                await asyncio.sleep(0)
                if self._has_left:
                    raise ClientDisconnect
        return bool(block)

    async def _send_in_time(self, send: Send, path: str) -> None:
        async with asyncio.timeout(None) as deadline:
            clock = asyncio.create_task(self._keep_time(deadline))
            try:
                await self._send_events(send, path)
            finally:
                clock.cancel()

    async def _keep_time(self, deadline: asyncio.Timeout) -> None:
        """One clock for the whole stream: timers for each wait and each write would cost more than the write."""
        tick = min(KEEP_ALIVE_SECONDS, SEND_SECONDS) / TICKS
        while self._unheeded < SEND_SECONDS:
            self._unheeded += tick
            self.stream.wake()
            await asyncio.sleep(tick)
        deadline.reschedule(0)

    async def _send_events(self, send: Send, path: str) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS + self._headers})
        try:
            spoke = time.monotonic()
            while not self.stream.is_over:
                pieces, self._unheeded = await self.stream.take(), 0
                if self.recorder:
                    self.recorder.add(pieces)
                has_spoken = bool(pieces) and await self._write_events(send, self.reply.stream(pieces))
                if not has_spoken and time.monotonic() > spoke + KEEP_ALIVE_SECONDS and not self.stream.is_over:
                    has_spoken = await self._write_events(send, self.reply.stream([]))  # nothing can be shown yet
                spoke = time.monotonic() if has_spoken else spoke
            if self.keep:
                await self.keep()
            await self._write_events(send, self.reply.end(), is_last=True)
            ending, may_move = b"", False
        except ClientDisconnect:
            raise
        except Exception as error:
            failure = as_api_error(error)
            ending, may_move = failure.event(path), failure.status == 503  # or another replica would do no better
        if self.recorder and not may_move:
            ending += journal.last_note(self.stream.record.summary)
        await send({"type": "http.response.body", "body": ending})

    async def _write_events(self, send: Send, events: Iterable[bytes], *, is_last: bool = False) -> bool:
        if self.recorder:
            state = journal.ENDED if is_last else journal.DRAINING if self.service.is_draining else journal.RUNNING
            events = self.recorder.noting(events, state)
        return await self._write(send, in_blocks(events))
