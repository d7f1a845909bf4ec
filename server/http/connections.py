"""Hypercorn's connections, which a drain needs to see, and which have faults in 0.18.

Each mending method can go once tests/server/api/test_connections.py passes without it.
"""

import asyncio
import contextlib
import fcntl
import ssl
import termios
from typing import Any

import hypercorn.asyncio.run
import hypercorn.protocol.h2
from h2.errors import ErrorCodes
from h2.events import DataReceived, Event
from h2.exceptions import ProtocolError
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.config import Config
from hypercorn.events import Closed
from hypercorn.protocol.h2 import BUFFER_HIGH_WATER, H2Protocol, StreamBuffer


class HttpConfig(Config):
    """Also holds the open connections, as it is all that they are given of their server."""

    def __init__(self, tls: ssl.SSLContext | None, drain_seconds: float) -> None:
        self.connections: set[Connection] = set()
        self._tls, self.drain_seconds = tls, drain_seconds

    @property
    def ssl_enabled(self) -> bool:
        return self._tls is not None

    def create_ssl_context(self) -> ssl.SSLContext | None:
        return self._tls


class Connection(TCPServer):
    config: HttpConfig
    _client_closed = False

    @property
    def is_busy(self) -> bool:
        """Whether it has an open request, or bytes of a response that have yet to reach the client's machine."""
        protocol = self.protocol.protocol
        return bool(protocol.streams if isinstance(protocol, H2Protocol) else protocol.stream) or self._is_sending

    @property
    def _is_sending(self) -> bool:
        with contextlib.suppress(OSError, ValueError, TypeError):  # it has closed, or this is not Linux
            if any(fcntl.ioctl(self.writer.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4))):
                return True
        return bool(self.writer.transport.get_write_buffer_size())

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self.config.connections.discard(self)

    async def _read_data(self) -> None:
        """Ends when the client has closed. Hypercorn first waits out the idle timer, and holds the descriptor."""
        self.config.connections.add(self)
        await super()._read_data()
        self._client_closed = True
        await self.idle_task.stop()

    async def _idle_timeout(self) -> None:
        if not self._client_closed:  # a response that ends later starts the timer again
            await super()._idle_timeout()


class _TlsConnection(Connection):
    """Ends once the client has everything. asyncio would wait 30 s for a goodbye, which no idle client says."""

    async def _initiate_server_close(self) -> None:
        await self.protocol.handle(Closed())
        await self._end()

    async def _close(self) -> None:
        await self._end()
        await self.idle_task.stop()

    async def _end(self) -> None:
        if not self.writer.is_closing():  # after a second close, any use of the transport raises
            self.writer.close()
        try:
            while self.writer.get_extra_info("socket") and self._is_sending and not self.context.terminated.is_set():
                await asyncio.sleep(0.05)
        finally:
            self.writer.transport.abort()


def _connection(app: Any, loop: Any, config: HttpConfig, *others: Any) -> Connection:
    return (_TlsConnection if config.ssl_enabled else Connection)(app, loop, config, *others)


class _Http2(H2Protocol):
    """Keeps one stream's early end from cutting the others, which behind a proxy are other clients'."""

    async def _handle_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, DataReceived) and event.stream_id not in self.streams:  # more of a refused body
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            else:
                await super()._handle_events([event])
        await self._flush()

    async def _close_stream(self, stream_id: int) -> None:
        """Of a stream that ends unfinished, Hypercorn tells no client, and keeps the buffer. The thousandth fails."""
        await super()._close_stream(stream_id)
        if (buffer := self.stream_buffers.get(stream_id)) and not buffer.complete:
            await buffer.close()
            self.priority.unblock(stream_id)  # so that the task that sends comes to it, and forgets it
            await self.has_data.set()
            if not self.closed:
                with contextlib.suppress(ProtocolError):  # the client has cancelled it
                    self.connection.reset_stream(stream_id, ErrorCodes.INTERNAL_ERROR)
                await self._flush()


class _Buffer(StreamBuffer):
    async def push(self, data: bytes) -> None:
        """Waits while the client is behind. Hypercorn goes on when its window is shut, and buffers without end."""
        await super().push(data)
        if len(self.buffer) >= BUFFER_HIGH_WATER:
            await self.drain()


# No setting chooses the classes.
hypercorn.asyncio.run.TCPServer = _connection  # pyright: ignore
hypercorn.protocol.H2Protocol = _Http2  # pyright: ignore
hypercorn.protocol.h2.StreamBuffer = _Buffer  # pyright: ignore
