"""Takes one request to one replica after another, until its client has the whole reply."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
from starlette.types import Scope

from ..http.errors import ApiError
from ..http.record import this_record
from .downstream import Client, CutOff
from .events import CRASH, Splice
from .journal import Journal
from .placement import Affinity, choose
from .pool import Pool
from .replica import Outcome, Replica
from .upstream import Lost, NotReached, Reply, ask

log = logging.getLogger(__name__)

MAX_DEATHS = 2  # of replicas that held the request, which may be what kills them
MAX_FAILURES = 3  # of any kind, since its last token
BUSY_SECONDS, BUSY_PAUSE_SECONDS = 30.0, 1.0  # for which a broken stream asks busy replicas again, and how often


@dataclass
class Fleet:
    """What all requests share."""

    pool: Pool
    http: aiohttp.ClientSession
    has_stopped: bool = False
    migrations: Counter[tuple[str, str]] = field(default_factory=Counter)  # by cause and outcome
    barred: int = 0


class Relay:
    def __init__(self, fleet: Fleet, scope: Scope, affinity: Affinity | None, client: Client) -> None:
        self._fleet, self._scope, self._affinity, self._client = fleet, scope, affinity, client
        self._journal, self._splice = Journal(affinity.tag if affinity else ""), Splice()
        self._tried: dict[Replica, Outcome] = {}  # since the last token
        self._deaths = 0
        self._refused: Reply | None = None  # the last to say why, in words that say more than ours
        self._has_content, self._logged = False, this_record()

    async def run(self) -> None:
        reply = await self._find()
        while reply:
            outcome: Outcome = "client_left"
            try:
                outcome, successor = await self._pass_on(reply)
            finally:
                reply.close()
                self._record(reply.replica, outcome)
            if outcome == "answered":
                return self._logged.adopt(reply.summary)
            reply = successor or await self._recover()
        await self._fail()

    async def _pass_on(self, reply: Reply) -> tuple[Outcome, Reply | None]:
        """A draining replica is left only once another has taken over, whose reply is then given too."""
        await self._client.begin(reply.status, reply.headers)
        self._splice.move()
        self._refused, chunk, may_leave = None, reply.opening, True
        while chunk and not reply.failure:
            await self._write(reply, chunk)
            if may_leave and reply.is_draining:
                may_leave, self._tried[reply.replica] = False, "drained"
                if successor := self._count_migration("drain", await self._find()):
                    return "drained", successor
            try:
                chunk = await reply.read()
            except Lost as error:
                self._note_loss(reply.replica, error, is_death=not reply.is_draining)
                if not reply.is_events:
                    self._logged.note_error(503, "The response was cut short: its replica was lost.")
                    raise CutOff from error
                break
        else:
            if not reply.failure:
                return "answered", None
            self._note_refusal(reply)
        return "cut_short" if reply.has_content else "failed", None

    async def _write(self, reply: Reply, chunk: bytes) -> None:
        if reply.has_content:
            if not self._has_content and reply.is_events:
                self._logged.note_first_token(time.monotonic())
            self._has_content = True
            self._tried.clear()
        if reply.notes:
            self._journal.add(reply.notes.entries)
        elif reply.has_content:
            self._journal.give_up()
        await self._client.write(self._splice.add(chunk) if reply.is_events else chunk)

    async def _recover(self) -> Reply | None:
        """A client that has had tokens cannot simply ask again, so its stream waits for room."""
        if not self._has_content:
            return await self._find()
        deadline = time.monotonic() + BUSY_SECONDS
        while not (reply := await self._find()) and "busy" in self._tried.values() and time.monotonic() < deadline:
            await asyncio.sleep(BUSY_PAUSE_SECONDS)
            self._tried = {replica: outcome for replica, outcome in self._tried.items() if outcome != "busy"}
        return self._count_migration("failure", reply)

    async def _find(self) -> Reply | None:
        """The reply of the first replica that takes the request from where its client is."""
        while self._may_move():
            replica = choose([each for each in self._fleet.pool.ready if each not in self._tried], self._affinity)
            if replica is None:
                break
            answer: Reply | Outcome = "client_left"
            try:
                if isinstance(answer := await self._ask(replica), Reply):
                    return answer
            finally:
                if not isinstance(answer, Reply):
                    self._record(replica, answer)
        return None

    def _may_move(self) -> bool:
        has_tries = self._deaths < MAX_DEATHS and [*self._tried.values()].count("failed") < MAX_FAILURES
        return has_tries and self._journal.is_complete and not self._fleet.has_stopped

    async def _ask(self, replica: Replica) -> Reply | Outcome:
        try:
            reply = await ask(self._fleet.http, replica, self._scope, self._journal)
        except NotReached:
            return "unreachable"
        except Lost as error:
            self._note_loss(replica, error, is_death=True)
            return "failed"
        fits = reply.notes if self._journal.entries else reply.is_events or not self._client.has_begun
        if fits and not reply.is_refusal:
            return reply
        reply.close()
        if self._journal.entries and not reply.is_refusal:
            log.warning("Replica %s cannot continue a stream (status %d)", replica.address, reply.status)
            return "declined"
        self._note_refusal(reply)
        return "busy" if reply.status == 429 else "failed"

    def _note_loss(self, replica: Replica, error: Exception, *, is_death: bool) -> None:
        # Not the error's own text: it may hold the URL, which is the user's.
        log.warning("Lost a request on replica %s: %s", replica.address, type(error).__name__)
        self._deaths += is_death

    def _note_refusal(self, reply: Reply) -> None:
        self._refused = reply if reply.failure or not self._client.has_begun else self._refused
        self._deaths += bool(CRASH.search(reply.failure or reply.opening))

    def _record(self, replica: Replica, outcome: Outcome) -> None:
        self._tried[replica] = outcome
        replica.outcomes[outcome] += 1
        before = self._logged.more.get("replicas")
        self._logged.more["replicas"] = ",".join(filter(None, [before, f"{replica.address}/{outcome}"]))

    def _count_migration(self, cause: str, reply: Reply | None) -> Reply | None:
        self._fleet.migrations[cause, "moved" if reply else "not_moved"] += 1
        return reply

    async def _fail(self) -> None:
        client, path, refused, headers = self._client, self._scope["path"], self._refused, []
        reason = "its replica was lost" if self._has_content else "no replica could answer it"
        if self._fleet.has_stopped:
            reason = "the router shut down"
        elif self._deaths >= MAX_DEATHS:
            log.warning("A request is offered to no more replicas, as two have failed while they held it")
            self._fleet.barred += 1
            reason, refused = "two replicas failed while they held it, so it is not offered to a third", None
            headers = [(b"x-should-retry", b"false")]  # or OpenAI's and Anthropic's clients would do that
        error = ApiError(503, f"The request was cut short: {reason}.")
        if client.has_begun:
            error.note()
            await client.write((refused and refused.failure) or error.event(path))
        elif refused:
            self._logged.adopt(refused.summary)
            await client.begin(refused.status, refused.headers)
            await client.write(refused.failure or refused.opening)
        else:
            response = error.response(path)
            await client.begin(response.status_code, response.raw_headers + headers)
            await client.write(bytes(response.body))
