"""Takes items from the durable queue whenever this replica has room for them, and runs them."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

from .api.chat import CHAT
from .api.completions import COMPLETIONS
from .api.encoding import encode_json, in_blocks
from .api.queued import workers
from .api.queued.store import BatchStore
from .api.reply import StreamOptions
from .api.responses import RESPONSES
from .api.stored.store import ResponseStore
from .api.workers import QUEUED_RUN
from .chat.caller import Caller
from .chat.completion import Collector
from .chat.errors import InvalidRequest
from .http.errors import as_api_error
from .http.record import Record, this_record
from .http.service import Service
from .queue import batches, leases, responses
from .queue.batches import Result
from .queue.database import Database, Unavailable, default_url
from .queue.leases import Item, Key

log = logging.getLogger(__name__)

DIALECTS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": RESPONSES,
    workers.ENDPOINT: QUEUED_RUN,
}
LOOK_SECONDS, EMPTY_SECONDS, RETRY_SECONDS, GOODBYE_SECONDS = 0.01, 0.5, 1.0, 5.0
FORGET_SECONDS = 60.0  # between looks for stored responses that have expired
STARVED_SECONDS = 120.0  # without a token beside live traffic, after which another replica may do better
MOST_POOL_SHARE, SATURATED = 0.9, 0.9
MAX_RESULT_BYTES = 2**28
SUSPECT_TRIES = 3  # from this try on an item runs alone, so that if it kills its replica it takes no other along


class _Starved(Exception):
    pass


class BatchWorker:
    def __init__(self, service: Service, stored: ResponseStore, database: Database, lease_seconds: float) -> None:
        self._service, self._stored, self._database, self._lease_seconds = service, stored, database, lease_seconds
        self._worker, self._submitted = str(uuid.uuid4()), asyncio.Event()
        self._held: dict[Key, asyncio.Task[None]] = {}
        self._opening: set[Key] = set()  # claimed, but not yet in the engine

    def wake(self) -> None:
        self._submitted.set()

    async def run(self) -> None:
        """Until the replica drains or fails. Then it hands back what it holds."""
        service = self._service
        try:
            async with asyncio.TaskGroup() as group:
                loops = [group.create_task(loop()) for loop in (self._keep_leases, self._pull, self._forget_responses)]
                while not service.is_draining and not service.failure:
                    await asyncio.sleep(0.05)
                for task in loops:
                    task.cancel()
        except* Exception:
            log.exception("This replica takes no more items from the queue")
            service.metrics.is_queue_up = False
        finally:
            for task in self._held.values():
                task.cancel()
            if self._held:
                await asyncio.wait(self._held.values(), timeout=GOODBYE_SECONDS)

    def _has_room(self) -> bool:
        """It keeps a few items ready to start, so the engine's own admission sets the pace."""
        service, stats = self._service, self._service.metrics.stats
        if not service.loaded or stats.waiting or stats.used_pages > MOST_POOL_SHARE * service.loaded.capacity.pages:
            return False
        if service.is_frozen:  # each refusal would use up one of an item's tries
            return False
        if service.image_bytes > service.most_image_bytes // 2:
            return False
        ready = 1 if stats.live_busy > SATURATED else max(4, service.loaded.capacity.max_running // 16)
        return len(self._opening) + service.queued_count - stats.queued_running < ready

    async def _pull(self) -> None:
        await self._insist(leases.register, self._service.names)
        while True:
            if not self._has_room():
                await asyncio.sleep(LOOK_SECONDS if self._service.loaded else EMPTY_SECONDS)
                continue
            self._submitted.clear()
            item = await self._insist(leases.claim, self._worker, self._service.names, self._lease_seconds)
            if not item:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._submitted.wait(), EMPTY_SECONDS)
            elif item.key not in self._held:  # or its lease had lapsed here, and is now renewed
                others = list(self._held.values()) if item.tries >= SUSPECT_TRIES else []
                self._opening.add(item.key)
                task = self._held[item.key] = asyncio.create_task(self._work(item, others))
                task.add_done_callback(lambda _, key=item.key: (self._held.pop(key), self._opening.discard(key)))
                if item.tries >= SUSPECT_TRIES:
                    await asyncio.wait([task])

    async def _keep_leases(self) -> None:
        database, metrics = self._database, self._service.metrics
        while True:
            with contextlib.suppress(Unavailable):
                if keys := set(self._held):
                    lost = keys - await database.call(leases.renew, self._worker, keys, self._lease_seconds)
                    for key in lost & self._held.keys():  # cancelled, or given to another
                        self._held[key].cancel()
                await database.call(leases.reclaim_expired)
                await database.call(batches.forget_old)
                metrics.queue_depth = await database.call(batches.count_unfinished)
            metrics.is_queue_up = not database.fault
            await asyncio.sleep(self._lease_seconds / 6)

    async def _forget_responses(self) -> None:
        """Even if this replica stores none: those that did may be gone."""
        while True:
            with contextlib.suppress(Unavailable):
                while await self._database.call(responses.forget_old):
                    await asyncio.sleep(LOOK_SECONDS)
            await asyncio.sleep(FORGET_SECONDS)

    async def _work(self, item: Item, others: list[asyncio.Task[None]]) -> None:
        service, counts_as_try = self._service, True
        try:
            result = await self._observed(item, others)
            if result:
                is_first = await self._insist(leases.finish, item.key, result)
                service.metrics.queue_items[
                    "duplicate" if not is_first else "completed" if result.status == 200 else "failed"
                ] += 1
                return
            counts_as_try = not service.is_draining
        except (asyncio.CancelledError, _Starved):
            counts_as_try = bool(service.failure) and not service.is_draining
        service.metrics.queue_items["handed_back"] += 1
        with contextlib.suppress(Unavailable):  # its lease will expire
            await self._database.call(leases.hand_back, self._worker, item.key, counts_as_try)

    async def _observed(self, item: Item, others: list[asyncio.Task[None]]) -> Result | None:
        (batch, position), result = item.key, None
        record = Record(f"{batch}:{position}", "QUEUED", item.endpoint, account=item.account, more={"try": item.tries})
        with self._service.observer.watching(record, {}):
            try:
                return (result := await self._generate(item, others))
            finally:
                record.status = result.status if result else record.outcome
                record.summary.ended = record.summary.ended if result else "handed_back"

    async def _generate(self, item: Item, others: list[asyncio.Task[None]]) -> Result | None:
        """None if it may yet succeed."""
        service, collector, stream, body = self._service, Collector(), None, []
        try:
            if others:
                await asyncio.wait(others)
            caller = Caller(item.account, prefill=service.standing_offer, is_queued=True)
            call, keep = await self._stored.prepare(service, item.body, DIALECTS[item.endpoint], caller, item.model)
            stream = await service.open(call.prompts, call.sampling, call.caller, may_wait=True)
            self._opening.discard(item.key)
            while not stream.is_over:
                collector.add(taken := await stream.take(STARVED_SECONDS))
                if not taken and service.metrics.stats.live_busy > SATURATED:
                    this_record().note_error(503, f"It had no token for {STARVED_SECONDS:.0f} s beside live requests.")
                    raise _Starved
            generation = stream.generation
            reply = call.reply(generation, item.model, StreamOptions())
            for block in in_blocks(encode_json(reply.whole(collector.whole()))):
                body.append(block)
                if len(body) * len(block) > MAX_RESULT_BYTES:
                    raise InvalidRequest(f"The result is over the limit of {MAX_RESULT_BYTES // 2**20} MiB.")
                await asyncio.sleep(0)
            if keep:
                await keep(reply, 0)
        except _Starved:
            raise
        except Exception as error:
            (failure := as_api_error(error)).note()
            return None if failure.status == 503 else Result(failure.status, msgspec.json.encode(failure.body()))
        finally:
            if stream:
                service.close(stream)
        usage = {name: getattr(generation, name) for name in batches.USAGE}
        return Result(200, b"".join(body), usage)

    async def _insist(self, function: Callable[..., Any], *arguments: Any) -> Any:
        while True:
            try:
                return await self._database.call(function, *arguments)
            except Unavailable:
                await asyncio.sleep(RETRY_SECONDS)


def open_queue(
    service: Service, stored: ResponseStore, url: str | None, lease_seconds: float, *, pulls: bool
) -> tuple[BatchStore, BatchWorker | None]:
    """Routes and leases each have their own connections, so that neither can hold up the other."""
    if url == "off":
        return BatchStore(service, None), None
    for_routes, for_leases = (Database(url or default_url()) for _ in range(2))
    batch_worker = BatchWorker(service, stored, for_leases, lease_seconds) if pulls else None
    return BatchStore(service, for_routes, batch_worker.wake if batch_worker else lambda: None), batch_worker
