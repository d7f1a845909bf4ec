"""On the decode leader: asks for the pages that admitted requests lack, and decides when to do without."""

import logging
import secrets
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..kv_cache.connector import KVConnector
from ..messages import CANCELLED
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, Transfer
from .blocks import Holdings
from .messages import IMAGES_VERSION, LEADER, VERSION, Ask, Drop, Failed, Fetch, Landed, Ready
from .transport import FROZEN_SECONDS, MOST_FRAME_BYTES, Peer, Transport

log = logging.getLogger(__name__)

MOST_PIXEL_BYTES = MOST_FRAME_BYTES * 7 // 8  # the rest of an Ask is for its tokens


@dataclass
class _Import:
    sequence: Sequence
    transfer: Transfer
    deadline: float
    counts: dict[int, int] = field(default_factory=dict)  # of each block's pages
    awaited: Counter[int] = field(default_factory=Counter)  # and of the hosts that have yet to stage it


class Importer(KVConnector):
    def __init__(
        self,
        transport: Transport,
        holdings: Holdings,
        scheduler: Scheduler,
        identity: dict[str, str],
        kv_dtype: str,
        seconds: float,
        fewest_tokens: int,
    ) -> None:
        """A transfer that makes no progress for `seconds` is given up, and one of too few tokens is not begun."""
        self._fewest_tokens = fewest_tokens
        self._transport, self._holdings, self._scheduler = transport, holdings, scheduler
        self._identity, self._kv_dtype, self._seconds = identity, kv_dtype, seconds
        self._imports: dict[bytes, _Import] = {}
        self._last_complaint = ""

    def handle(self, message: Any, sender: Peer) -> None:
        if not (own := self._imports.get(message.key)):
            return
        sequence, hosts = own.sequence, self._holdings.hosts(own.sequence.rank)
        match message:
            case Ready(key, first, count, sources, cached_tokens):
                sources = [(sequence.request.prefill if at == LEADER else at, heads) for at, heads in sources]
                own.counts[first], own.awaited[first] = count, len(hosts)
                sequence.cached_tokens = max(sequence.cached_tokens, cached_tokens)
                for host in hosts:
                    self._transport.send(host, Fetch(key, first, count, sources, sequence.rank))
            case Landed(_, first):
                own.awaited[first] -= 1
                if not own.awaited[first]:
                    own.transfer.landed[first] = own.counts[first]
            case Failed(_, kind, reason):
                self._give_up(own, kind, reason)

    def lose(self, peer: Peer, reason: str) -> None:
        lost = [own for own in self._imports.values() if own.sequence.request.prefill == peer]
        was_frozen = any(self._scheduler.clock() - (own.deadline - self._seconds) >= FROZEN_SECONDS for own in lost)
        for own in lost:
            self._give_up(own, "timeout" if was_frozen else "unreachable", reason)

    def look_up(self, sequence: Sequence, first: int) -> Transfer | None:
        request, limits = sequence.request, self._scheduler.limits
        end = sequence.reusable // limits.page_size
        if sequence.is_resumed or end * limits.page_size - sequence.computed < self._fewest_tokens:
            return None
        if not request.prefill:
            self._scheduler.totals.fallbacks["none_offered"] += 1
            return None
        images = tuple(each for each in request.images if each.start < end * limits.page_size + limits.lookahead)
        if sum(len(each.pixels) for each in images) > MOST_PIXEL_BYTES:
            self._fall_back(request.prefill, "refused", f"its images take over {MOST_PIXEL_BYTES // 2**20} MiB")
            return None
        transfer = Transfer(first, end, secrets.token_bytes(16), awaits_snapshot=bool(limits.snapshots))
        self._imports[transfer.key] = _Import(sequence, transfer, self._scheduler.clock() + self._seconds)
        wanted = sequence.tokens(0, end * limits.page_size).tolist(), first, limits.block_pages, self._kv_dtype
        (following,) = sequence.tokens(end * limits.page_size, end * limits.page_size + 1)
        ask = Ask(
            transfer.key,
            self._identity,
            request.scope,
            request.session,
            request.is_queued,
            *wanted,
            IMAGES_VERSION if images else VERSION,
            following,
            images,
            request.origin,
        )
        self._transport.send(request.prefill, ask)
        return transfer

    def load(self, transfer: Transfer, first: int, count: int) -> None:
        own, scheduler = self._imports[transfer.key], self._scheduler
        self._transport.send(own.sequence.request.prefill, Landed(transfer.key, first))
        scheduler.totals.transferred_tokens += count * scheduler.limits.page_size
        own.deadline = scheduler.clock() + self._seconds
        if transfer.is_done:
            del self._imports[transfer.key]

    def poll(self) -> None:
        for key, own in list(self._imports.items()):
            if own.sequence.incoming is not own.transfer:
                self._close(own, Failed(key, CANCELLED, "its request has ended"))
            elif self._scheduler.clock() > own.deadline:
                self._give_up(own, "timeout", f"it sent nothing for {self._seconds:g} seconds")

    def _give_up(self, own: _Import, kind: str, reason: str) -> None:
        """The request keeps the pages that it has, and computes the rest here."""
        if own.sequence.incoming is own.transfer:
            own.sequence.incoming = None
            self._fall_back(own.sequence.request.prefill, kind, reason)
        self._close(own, Failed(own.transfer.key, kind, reason))

    def _fall_back(self, pool: str, kind: str, reason: str) -> None:
        self._scheduler.totals.fallbacks[kind] += 1
        complaint = f"Prefilling here, and not at {pool}: {reason}"
        log.log(logging.DEBUG if complaint == self._last_complaint else logging.WARNING, complaint)
        self._last_complaint = complaint

    def _close(self, own: _Import, failed: Failed) -> None:
        del self._imports[failed.key]
        if failed.kind != "unreachable" or own.counts:
            self._transport.send(own.sequence.request.prefill, failed)
        for host in self._holdings.hosts(own.sequence.rank):  # but not the blocks that a step is about to take
            self._transport.send(host, Drop(failed.key, own.transfer.next, sys.maxsize))
