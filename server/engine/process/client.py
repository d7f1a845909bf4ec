"""The server's handle on its engine process."""

import asyncio
import contextlib
import itertools
import os
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from ..messages import Capacity, EngineDied, Request
from ..options import Options
from . import wire

DISMISSAL_SECONDS = 20.0
# A CPU streams weights faster from huge pages, which Linux often gives only on request.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
WORKER = (f"{__package__}.worker",)


class EngineProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer
        self._pinging: asyncio.Task[None] | None = None  # in a cluster
        self.drain_wanted = asyncio.Event()  # by another host
        self._missed_heartbeats = 0
        self._saves_pages = False
        self._question_ids, self._asked = itertools.count(), dict[int, asyncio.Future[wire.Answer | None]]()

    @classmethod
    async def spawn(cls, worker: Sequence[str] = WORKER) -> Self:
        """`worker` is the module to run, and its arguments."""
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps files in the current folder from shadowing libraries.
            command = sys.executable, "-P", "-m", *worker, str(theirs.fileno())
            process = await asyncio.create_subprocess_exec(
                *command, pass_fds=[theirs.fileno()], env=HUGE_PAGES | os.environ
            )
        return cls(process, *await asyncio.open_connection(sock=ours))

    async def load(self, model: str, folder: Path, options: Options) -> Capacity:
        self._writer.write(wire.frame(wire.Start(model, str(folder), options)))
        if (options.hosts or 1) > 1:
            self._pinging = asyncio.create_task(self._ping(options.host_timeout / 5))
        reply = await self._receive()
        if isinstance(reply, wire.Refused):
            raise ValueError(reply.reason)
        assert isinstance(reply, wire.Ready)
        self._saves_pages = bool(options.disk_cache or options.kv_store)
        return reply.capacity

    def submit(self, requests: list[Request]) -> None:
        for piece in wire.Submit.of(requests).pieces():
            self._writer.write(piece)

    def abort(self, ids: list[int]) -> None:
        self._writer.write(wire.frame(wire.Abort(ids)))

    async def ask(self, name: str, *arguments: Any) -> Any:
        """While reports are read. Raises ValueError if the engine refuses."""
        self._asked[id := next(self._question_ids)] = asyncio.Future()
        self._writer.write(wire.frame(wire.Question(id, name, list(arguments))))
        try:
            answer = await self._asked[id]
        finally:
            del self._asked[id]
        if not answer:
            raise EngineDied("the engine process has stopped")
        if answer.refusal:
            raise ValueError(answer.refusal)
        return answer.value

    async def report(self) -> wire.Report | wire.Placed:
        while not isinstance(reply := await self._receive(), wire.Report | wire.Placed):
            if isinstance(reply, wire.Drain):
                self.drain_wanted.set()
            elif isinstance(reply, wire.Answer):
                self._answer(reply.id, reply)
        return reply

    async def watch(self, note_silence: Callable[[float], None]) -> NoReturn:
        """While reports are read. It counts beats and not time, so a pause of this process is not the engine's."""
        while True:
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
            self._missed_heartbeats += 1
            note_silence(self._missed_heartbeats * wire.HEARTBEAT_SECONDS)

    async def stop(self, *, is_sound: bool) -> None:
        """A sound engine first saves its last pages, and dismisses hosts that would take its exit for a failure."""
        for id in self._asked:
            self._answer(id, None)
        if is_sound and (self._pinging or self._saves_pages):
            self._writer.write(wire.frame(wire.Stop()))
            with contextlib.suppress(TimeoutError, ConnectionError):
                await asyncio.wait_for(self._reader.read(), DISMISSAL_SECONDS)
        if self._pinging:
            self._pinging.cancel()
        if self._process.returncode is None:
            self._process.kill()  # it may be frozen
        await self._process.wait()
        self._writer.close()

    def _answer(self, id: int, answer: wire.Answer | None) -> None:
        if (asked := self._asked.get(id)) and not asked.done():
            asked.set_result(answer)

    async def _ping(self, seconds: float) -> None:
        while not self._writer.is_closing():
            self._writer.write(wire.frame(wire.Ping()))
            await asyncio.sleep(seconds)

    async def _receive(self) -> wire.Reply:
        try:
            header = await self._reader.readexactly(wire.HEADER.size)
            reply = wire.replies.decode(await self._reader.readexactly(*wire.HEADER.unpack(header)))
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            status = await self._process.wait()
            cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineDied(f"the engine process {cause}") from error
        self._missed_heartbeats = 0
        if isinstance(reply, wire.Failed):
            raise EngineDied(reply.reason)
        return reply
