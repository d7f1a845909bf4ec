"""Reads and writes stored responses for a replica. Only a request that reads one depends on the database."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from ...chat.caller import Caller
from ...http.auth import MAX_BODY_BYTES
from ...http.errors import ApiError
from ...http.service import Service
from ...queue import responses
from ...queue.database import THREADS, Database, Unavailable, default_url
from ...queue.responses import Turn
from ..dialect import Dialect
from ..intake import Prepared, prepare, read_request, work_on
from ..reply import Reply
from ..responses import RESPONSES
from ..responses_reply import ResponseReply
from .request import STORED, Given, take_apart, too_long

log = logging.getLogger(__name__)

ID = re.compile(r"(resp|item)_[0-9a-f]{32}")
ENDING_SECONDS = 0.25  # for which a reply's end waits for a database that has kept up so far
LOOK_AGAIN_SECONDS = (0.1, 0.3, 0.6)  # for what another replica may still be writing
READ_SECONDS, GOODBYE_SECONDS = 10.0, 5.0
RETRY_SECONDS, UNSAVED_SECONDS, MOST_UNSAVED_BYTES = 1.0, 600.0, 2**28
WHY_MISSING = "It was not stored for this account, or it was deleted or has expired."

Keep = Callable[[Reply, int], Awaitable[None]]  # stores a finished reply, as that attempt at it


@dataclass(frozen=True)
class _Unsaved:
    account: str
    ids: set[str]  # its own and its output's
    since: float


class ResponseStore:
    def __init__(self, queue: str | None, *, is_on: bool) -> None:
        """It has its own connections, so that no turn waits behind a batch's upload."""
        if is_on and queue == "off":
            raise ValueError("--store-responses keeps responses in the database of --queue, which must not be off")
        self._database = Database(queue or default_url()) if is_on else None
        self._unsaved: dict[asyncio.Task[None], _Unsaved] = {}  # the oldest first
        self._unsaved_bytes, self._writers = 0, asyncio.Semaphore(THREADS)

    async def prepare(
        self, service: Service, body: bytes, dialect: Dialect, caller: Caller, model: str | None = None
    ) -> tuple[Prepared, Keep | None]:
        """A request in any dialect, with the stored items that it names."""
        keep = None
        if self._database and dialect is RESPONSES:
            service.require_ready()
            given = await work_on(body, take_apart)
            history, items = await self._history(caller.account, given), await self._items(caller.account, given)
            body, dialect = await asyncio.to_thread(given.body, history, items), STORED
            keep = partial(self._keep, caller.account, history + items) if given.is_stored else None
        return await read_request(service, body, prepare, dialect, caller, model), keep

    async def read(self, function: Callable[..., Any], account: str, id: str, *more: Any) -> Any:
        """Gives `function` of a response. Another account's looks just like one that never was."""
        if not self._database:
            raise ApiError(404, "This server stores no responses: it was started without --store-responses.")
        found = None
        if ID.fullmatch(id):
            found = await self._look(account, {id}, lambda found: found is not None, function, id, *more)
        if found is None:
            raise ApiError(404, f"There is no response {id[:100]!r}. {WHY_MISSING}", code="not_found")
        return found

    async def flush(self) -> None:
        if self._unsaved:
            await asyncio.wait(self._unsaved, timeout=GOODBYE_SECONDS)
        if self._unsaved:
            log.warning("%d responses are lost, as the database has not taken them", len(self._unsaved))

    async def _history(self, account: str, given: Given) -> list[bytes]:
        if given.previous is None:
            return []
        try:
            return [row.body for row in await self.read(responses.conversation, account, given.previous)]
        except ApiError as error:
            if error.status != 404:
                raise
            raise ApiError(400, error.message, "previous_response_id", "previous_response_not_found") from None

    async def _items(self, account: str, given: Given) -> list[bytes]:
        found: dict[str, bytes] = {}
        if ids := {item for item in given.items if isinstance(item, str) and ID.fullmatch(item)}:
            try:
                found = await self._look(account, ids, ids.issubset, responses.find_items, ids, MAX_BODY_BYTES)
            except OverflowError:
                raise too_long() from None
        for index, item in enumerate(given.items):
            if isinstance(item, str) and item not in found:
                raise ApiError(404, f"There is no item {item[:100]!r}. {WHY_MISSING}", f"input[{index}]", "not_found")
        return [found[item] if isinstance(item, str) else item for item in given.items]

    async def _look(
        self, account: str, ids: set[str], is_enough: Callable[[Any], bool], function: Any, *arguments: Any
    ) -> Any:
        """Calls `function` once this replica has written those `ids`, and again while another may be doing so."""
        assert self._database
        awaited = [task for task, own in self._unsaved.items() if own.account == account and own.ids & ids]
        try:
            async with asyncio.timeout(READ_SECONDS):
                if awaited:
                    await asyncio.wait(awaited)
                pauses = list(LOOK_AGAIN_SECONDS)
                while not is_enough(found := await self._database.call(function, account, *arguments)) and pauses:
                    await asyncio.sleep(pauses.pop(0))
                return found
        except (Unavailable, TimeoutError) as error:
            state = error.state if isinstance(error, Unavailable) else "unavailable"
            raise ApiError(503, f"The database of stored responses is {state}. Try again shortly.") from None

    async def _keep(self, account: str, input: list[bytes], reply: Reply, attempt: int) -> None:
        """The write is given a moment, so that the next turn finds it at once on any replica."""
        assert isinstance(reply, ResponseReply) and self._database
        body = reply.body()
        output = {item["id"]: msgspec.json.encode(item) for item in body["output"]}
        turn = Turn(account, body["id"], msgspec.json.encode(body), input, output, attempt)
        if self._unsaved_bytes + turn.size > MOST_UNSAVED_BYTES:
            return log.warning("A response is not stored, as too many wait for the database")
        own = _Unsaved(account, {turn.id, *output}, time.monotonic())
        is_behind = self._database.fault or next(iter(self._unsaved.values()), own).since < own.since - ENDING_SECONDS
        self._unsaved_bytes += turn.size
        self._unsaved[task := asyncio.create_task(self._save(self._database, turn))] = own
        task.add_done_callback(self._unsaved.pop)
        if not is_behind:
            await asyncio.wait([task], timeout=ENDING_SECONDS)

    async def _save(self, database: Database, turn: Turn) -> None:
        try:
            async with asyncio.timeout(UNSAVED_SECONDS), self._writers:
                while True:
                    with contextlib.suppress(Unavailable):
                        return await database.call(responses.save, turn)
                    await asyncio.sleep(RETRY_SECONDS)
        except TimeoutError:
            log.warning("A response is not stored, as the database has not taken it in %.0f s", UNSAVED_SECONDS)
        finally:
            self._unsaved_bytes -= turn.size
