"""The server's handle on its engine process."""

import asyncio
import socket
import sys
from pathlib import Path
from typing import Self

from . import wire
from .messages import Capacity, Request
from .options import Options


class EngineDied(RuntimeError):
    pass


class EngineProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer

    @classmethod
    async def spawn(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps files in the current folder from shadowing libraries.
            command = sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())
            process = await asyncio.create_subprocess_exec(*command, pass_fds=[theirs.fileno()])
        return cls(process, *await asyncio.open_connection(sock=ours))

    async def load(self, folder: Path, options: Options) -> Capacity:
        self._writer.write(wire.frame(wire.Start(str(folder), options)))
        reply = await self._receive()
        if isinstance(reply, wire.Refused):
            raise ValueError(reply.reason)
        assert isinstance(reply, wire.Ready)
        return reply.capacity

    def submit(self, requests: list[Request]) -> None:
        self._writer.write(wire.frame(wire.Submit(requests)))

    def abort(self, ids: list[int]) -> None:
        self._writer.write(wire.frame(wire.Abort(ids)))

    async def report(self) -> wire.Report:
        reply = await self._receive()
        assert isinstance(reply, wire.Report)
        return reply

    async def stop(self) -> None:
        if self._process.returncode is None:
            self._process.kill()  # it holds nothing that needs saving, and may be frozen
        await self._process.wait()
        self._writer.close()

    async def _receive(self) -> wire.Reply:
        try:
            header = await self._reader.readexactly(wire.HEADER.size)
            return wire.replies.decode(await self._reader.readexactly(*wire.HEADER.unpack(header)))
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            status = await self._process.wait()
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineDied(f"the engine process {cause}") from error
