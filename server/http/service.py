"""Between the routes and the engine: admits calls, and hands each its outputs."""

import asyncio
import contextvars
import dataclasses
import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from ..chat.caller import Caller
from ..chat.completion import Completion, Progress, join
from ..chat.errors import GenerationError, InvalidRequest
from ..chat.generation import Generation
from ..chat.images.cache import PictureCache
from ..chat.images.fetching import Fetcher
from ..chat.prompts import Prompt, Prompter
from ..chat.sampling import Sampling
from ..engine.host_memory import host_memory
from ..engine.messages import Capacity, EngineDied, Origin, Output, Request
from ..engine.process.wire import Placed, Report
from .auth import Keys
from .errors import ApiError
from .load_log import LoadLog
from .metrics import Metrics, Timing
from .observer import Observer
from .record import this_record

log = logging.getLogger(__name__)

FROZEN_SECONDS = 5.0  # without the engine's heartbeat, after which requests that have no token yet go elsewhere
LOST_SECONDS = 15.0  # and after which the others end too
SILENCE_SECONDS = 300.0  # an engine that has work or is frozen, and finishes no step for this long, is given up
TURN_SECONDS = 0.05  # of CPU time spent delivering a backlog of steps, after which the streams get to write


class Engine(Protocol):
    def submit(self, requests: list[Request]) -> None: ...
    def abort(self, ids: list[int]) -> None: ...
    async def ask(self, name: str, *arguments: Any) -> Any: ...
    async def report(self) -> Report | Placed: ...


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    prompter: Prompter
    capacity: Capacity


class Stream:
    """One call's pieces, kept until its client takes them."""

    def __init__(self, generation: Generation, replayed: list[Completion]) -> None:
        self.replayed = replayed  # what the client has had from other replicas
        self.generation, self.context = generation, contextvars.copy_context()  # which has the request's id
        self.record = this_record()
        self.record.summary.prompt_tokens = generation.prompt_tokens
        if replayed:
            self.record.more["replayed_tokens"] = generation.completion_tokens
            self.note_counts()
        self._pieces: list[Completion] = []
        self.ranks: list[int] = []  # of its choices, once the engine has placed them
        self.holding: asyncio.Task[None] | None = None  # its grammars
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def is_over(self) -> bool:
        return not (self.generation.unfinished or self._pieces or self._error)

    def put(self, item: Completion | Exception) -> None:
        if isinstance(item, Exception):
            self._error = item
        else:
            self._pieces.append(item)
        self._changed.set()

    def place(self, ranks: list[int]) -> None:
        self.ranks, self.record.more["rank"] = ranks, ",".join(map(str, sorted(set(ranks))))
        self._changed.set()

    def note_counts(self) -> None:
        own, generation = self.record.summary, self.generation
        own.cached_tokens, own.output_tokens = generation.cached_tokens, generation.completion_tokens

    async def wait_for_ranks(self) -> None:
        """Raises if the stream is refused or fails first."""
        while not self.ranks and not self.is_over:
            if self._error:
                raise self._error
            self._changed.clear()
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    async def take(self, patience: float | None = None) -> list[Completion]:
        """All that has arrived, one piece for each choice. Empty if it is woken, or `patience` seconds pass, first."""
        if not self._pieces and not self._error:
            self._changed.clear()
            alarm = asyncio.get_running_loop().call_later(patience, self.wake) if patience else None
            await self._changed.wait()
            if alarm:
                alarm.cancel()
        if self._error and not self._pieces:
            raise self._error
        pieces, self._pieces = self._pieces, []
        return join(pieces)


class Service:
    def __init__(
        self,
        names: list[str],
        max_waiting: int,
        secret: bytes = b"",
        media_hosts: Iterable[str] = (),
        observer: Observer | None = None,
    ) -> None:
        """A prefill or decode pool has the cluster's secret."""
        self.names, self.max_waiting, self.secret = names, max_waiting, secret
        self.metrics = Metrics(names[0], lambda: not self.why_unready)
        self.observer, self._load_log = observer or Observer(Keys([])), LoadLog()
        self.metrics.registry.register(self.observer.metrics)
        self.loaded: Loaded | None = None
        self.failure: str | None = None
        self.is_draining = self.is_frozen = False
        self.standing_offer = ""  # the prefill pool that a router's last probe named, for queued work
        self.queued_count = 0  # of those below, the ones from the durable queue
        self._open: dict[int, tuple[Stream, Timing]] = {}  # by request id
        self.fetcher, self.pictures = Fetcher(media_hosts), PictureCache()
        self.most_image_bytes = host_memory() // 8  # the engine's process holds them too
        self._unpacking_bytes = 0

    @property
    def image_bytes(self) -> int:
        """Of the calls that are under way. A small file can hold a great many pixels."""
        streams = {stream for stream, _ in self._open.values()}
        return self._unpacking_bytes + sum(stream.generation.image_bytes for stream in streams)

    @property
    def is_idle(self) -> bool:
        return not self._open and not self.metrics.stats.open_exports

    @property
    def why_unready(self) -> str:
        if self.failure:
            return f"The server is stopping: {self.failure}."
        if self.is_draining:
            return "The server is shutting down."
        if not self.loaded:
            return "The model is still loading."
        return "The engine is not responding." if self.is_frozen else ""

    def require_ready(self) -> Loaded:
        if self.why_unready or not self.loaded:
            raise ApiError(503, self.why_unready)
        return self.loaded

    async def open(
        self,
        prompts: list[Prompt],
        sampling: Sampling,
        caller: Caller,
        *,
        may_wait: bool,
        progress: dict[int, Progress] | None = None,
    ) -> Stream:
        """Starts generating, or goes on from the choices' `progress`. The caller must close the stream."""
        count = len(prompts) * sampling.n
        loaded = self._admit(count, caller, may_wait)
        prompts = [await self._unpacked(each, sampling, loaded, caller) if each.pictures else each for each in prompts]
        generation = await asyncio.to_thread(Generation, prompts, sampling, loaded.prompter, loaded.capacity, caller)
        stream = Stream(generation, await asyncio.to_thread(generation.replay, progress) if progress else [])
        if not (requests := generation.open_requests):  # it lacks only its last events
            return stream
        self._admit(len(requests), caller, may_wait)  # others came in meanwhile
        for request in requests:
            self._open[request.id] = (
                stream,
                Timing(caller.arrived, time.monotonic(), len(request.prompt), caller.is_queued),
            )
        self.queued_count += len(requests) * caller.is_queued
        if generation.is_constrained:
            stream.holding = asyncio.create_task(self._submit_constrained(loaded, stream))
        else:
            try:
                self._submit(loaded, stream, requests)
            except Exception as error:
                self._abort(stream, error)
        return stream

    def close(self, stream: Stream, reason: str = "abort") -> None:
        """Ends whatever the stream still has in the engine."""
        self._end([id for id in stream.generation.unfinished if id in self._open], reason, abort=True)
        if stream.holding:
            stream.holding.cancel()

    async def serve(self, loaded: Loaded) -> NoReturn:
        """Delivers the engine's outputs for as long as it lives."""
        self.loaded, self.metrics.capacity = loaded, loaded.capacity
        turn_began = time.thread_time()
        try:
            async with asyncio.timeout(None) as self._watchdog:
                while True:
                    self._deliver(await loaded.engine.report())
                    self._watchdog.reschedule(None)
                    self._expect_report()
                    if time.thread_time() > turn_began + TURN_SECONDS:
                        await asyncio.sleep(0)
                        turn_began = time.thread_time()
        except TimeoutError:
            reason = f"the engine finished no step for {SILENCE_SECONDS:.0f} seconds"
        except EngineDied as error:
            reason = str(error)
        self.fail(reason)
        raise EngineDied(reason)

    def fail(self, reason: str) -> None:
        """Gives every open stream an error, and refuses all that follow."""
        self.failure = reason
        for stream in {stream for stream, _ in self._open.values()}:
            stream.put(GenerationError(f"The request was cut short: {reason}.", retryable=True))
            self.close(stream, "error")

    def note_silence(self, seconds: float) -> None:
        """How long the engine has gone without a heartbeat. It may yet come back."""
        was_frozen, self.is_frozen = self.is_frozen, seconds >= FROZEN_SECONDS
        if self.is_frozen != was_frozen:
            log.warning("The engine's process %s", "responds again" if was_frozen else "has stopped responding")
        if self.is_frozen:
            self._expect_report()
            error = "The request was cut short: the engine is not responding."
            for stream in {stream for stream, _ in self._open.values()}:
                if seconds >= LOST_SECONDS or not stream.generation.completion_tokens:
                    self._abort(stream, GenerationError(error, retryable=True))

    def _admit(self, count: int, caller: Caller, may_wait: bool) -> Loaded:
        loaded = self.require_ready()
        most = loaded.capacity.max_running + self.max_waiting
        if count > most:
            raise InvalidRequest(f"n times the number of prompts is {count}, but must be at most {most}.", "n")
        held = len(self._open) - self.queued_count + count
        is_busy = held > loaded.capacity.max_running or self.metrics.stats.waiting
        if not caller.is_queued and (held > most or (is_busy and not may_wait)):
            raise ApiError(429, "The server has no room for another request. Try again shortly.", code="overloaded")
        return loaded

    async def _unpacked(self, prompt: Prompt, sampling: Sampling, loaded: Loaded, caller: Caller) -> Prompt:
        """A picture at a time, so that a call with many takes turns with the others."""
        size, scope = 3 * sum(each.pixels for each in prompt.pictures), caller.scope(sampling.cache_salt)
        if not caller.is_queued and (held := self.image_bytes) and held + size > self.most_image_bytes:
            raise ApiError(429, "The server has no room for more images. Try again shortly.", code="overloaded")
        self._unpacking_bytes += size
        try:
            tiles = [await asyncio.wrap_future(self.pictures.tiles(each, scope)) for each in prompt.pictures]
            return await asyncio.to_thread(prompt.with_tiles, tiles, scope, loaded.capacity)
        finally:
            self._unpacking_bytes -= size

    def _submit(self, loaded: Loaded, stream: Stream, requests: list[Request]) -> None:
        if requests[0].prefill:
            origin = Origin(stream.record.id, stream.record.traceparent)
            requests = [dataclasses.replace(request, origin=origin) for request in requests]
        loaded.engine.submit(requests)
        if loaded.capacity.ranks == 1:
            stream.place([0])
        self._expect_report()

    async def _submit_constrained(self, loaded: Loaded, stream: Stream) -> None:
        try:
            with stream.generation.compiling() as compiled:
                await asyncio.gather(*map(asyncio.wrap_future, compiled.values()))
                self._submit(loaded, stream, stream.generation.constrained(compiled))
                await asyncio.Future()  # until the stream is closed
        except Exception as error:
            self._abort(stream, error)

    def _expect_report(self) -> None:
        if (self._open or self.secret or self.is_frozen) and self._watchdog.when() is None:
            self._watchdog.reschedule(asyncio.get_running_loop().time() + SILENCE_SECONDS)

    def _deliver(self, report: Report | Placed) -> None:
        if isinstance(report, Placed):
            for stream in {self._open[id][0] for id in report.ranks if id in self._open}:
                stream.place(list(report.ranks.values()))
            return
        self.metrics.stats, now = report.stats, time.monotonic()
        self.metrics.record_steps(report.steps)
        self._load_log.add(report, self.metrics.kv_use, now)
        for prefilled in report.prefilled:
            self.observer.note_prefilled(prefilled)
        for id in (each for each in report.scores if each in self._open):
            self._open[id][0].generation.add_scores(id, report.scores[id])
        for output in (each for step in report.outputs for each in step.one_by_one()):
            if output.id in self._open:  # or an abort crossed it on the way
                self._deliver_one(output, *self._open[output.id], now)

    def _deliver_one(self, output: Output, stream: Stream, timing: Timing, now: float) -> None:
        try:
            piece = stream.generation.add(output)
        except GenerationError as error:
            if output.finish == "corrupt":
                stream.context.run(log.error, "A page's tag did not match. This is a fault in the server.")
            return self._abort(stream, error)
        except BaseException as error:  # a panic in a tokenizer's Rust is no Exception
            stream.context.run(log.error, "A reply could not be parsed", exc_info=error)
            return self._abort(stream, GenerationError("The server failed; its log has the cause.", retryable=False))
        stream.put(piece)
        self.metrics.record_token(timing, output, now)
        if output.queued_seconds is not None:
            stream.record.note_first_token(now, output.queued_seconds)
        if piece.finish_reason:
            self._end([output.id], piece.finish_reason, abort=not output.finish)

    def _abort(self, stream: Stream, error: Exception) -> None:
        stream.put(error)
        self.close(stream, "error")

    def _end(self, ids: list[int], reason: str, *, abort: bool) -> None:
        for id in ids:
            stream, timing = self._open.pop(id)
            stream.note_counts()
            stream.record.note_ending(reason)
            self.queued_count -= timing.is_queued
            self.metrics.record_end(timing, reason)
        if ids and abort and self.loaded and not self.failure:
            self.loaded.engine.abort(ids)
