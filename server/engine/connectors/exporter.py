"""On the prefill leader: makes a request of each Ask, and announces its blocks as their steps are sent."""

import itertools
import logging
import math
import sys
from dataclasses import dataclass, field
from typing import Any

from ..kv_cache.connector import KVConnector
from ..messages import CANCELLED, Origin, Prefilled, Request
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, Transfer
from .blocks import Holdings
from .messages import IMAGES_VERSION, TOWER, VERSION, Ask, Drop, Failed, Landed, Ready
from .transport import Peer, Transport

log = logging.getLogger(__name__)


@dataclass
class _Export:
    sequence: Sequence
    transfer: Transfer
    peer: Peer
    deadline: float = math.inf  # while it waits for the other side
    unfetched: dict[int, int] = field(default_factory=dict)  # each block's count of pages


class Exporter(KVConnector):
    def __init__(
        self, transport: Transport, holdings: Holdings, scheduler: Scheduler, identity: dict[str, str], seconds: float
    ) -> None:
        """A transfer whose blocks are not fetched for `seconds` is given up."""
        self._transport, self._holdings, self._scheduler = transport, holdings, scheduler
        self._identity, self._seconds = identity, seconds
        self._exports: dict[bytes, _Export] = {}
        self._ids = itertools.count(-1, -1)  # the server's own requests count upwards
        self._last_refusal = ""

    def handle(self, message: Any, sender: Peer) -> None:
        own = self._exports.get(message.key)
        match message:
            case Ask() if not own:
                self._open(message, sender)
            case Landed(key, first) if own and first in own.unfetched:
                own.transfer.credit += 1
                self._scheduler.totals.transferred_tokens += own.unfetched.pop(first) * self._scheduler.limits.page_size
                own.deadline = self._scheduler.clock() + self._seconds if own.unfetched else math.inf
                self._drop(own, Drop(key, first, first + 1))
            case Failed(_, kind) if own:
                self._close(own, kind if kind == CANCELLED else f"the decode pool gave it up ({kind})")

    def lose(self, peer: Peer, reason: str) -> None:
        for own in [own for own in self._exports.values() if own.peer == peer]:
            self._close(own, "the decode pool was lost")

    def save(self, transfer: Transfer, first: int, count: int) -> None:
        own, holdings = self._exports[transfer.key], self._holdings.of_block(count)
        sources = [(holdings.address_of(each), holdings.heads_of(each)) for each in holdings.senders(own.sequence.rank)]
        own.unfetched[first], own.deadline = count, min(own.deadline, self._scheduler.clock() + self._seconds)
        self._transport.send(own.peer, Ready(transfer.key, first, count, sources, own.sequence.cached_tokens))

    def poll(self) -> None:
        now = self._scheduler.clock()
        for key, own in list(self._exports.items()):
            sequence, transfer = own.sequence, own.transfer
            if transfer.is_done and not own.unfetched:
                self._scheduler.count_prompt(sequence)
                self._close(own, "")
            elif now > own.deadline or sequence.has_ended:
                self._transport.send(
                    own.peer, Failed(key, "timeout" if now > own.deadline else "refused", "it gave the request up")
                )
                self._close(own, "its pages were not fetched in time" if now > own.deadline else "the engine ended it")
        self._scheduler.totals.open_exports = len(self._exports)

    def _open(self, ask: Ask, peer: Peer) -> None:
        limits = self._scheduler.limits
        if refusal := self._refusal(ask):
            log.log(
                logging.DEBUG if refusal == self._last_refusal else logging.WARNING, "Refused a transfer: %s", refusal
            )
            self._last_refusal = refusal
            return self._transport.send(peer, Failed(ask.key, "refused", refusal))
        request = Request(
            id=next(self._ids),
            prompt=ask.tokens + [ask.following] * limits.lookahead,
            images=ask.images,
            max_tokens=0,
            scope=ask.scope,
            session=ask.session,
            is_queued=ask.is_queued,
            origin=ask.origin,
        )
        self._scheduler.submit(request)
        sequence, block = self._scheduler.sequences[request.id], min(ask.block_pages, limits.block_pages)
        window = 2 * math.ceil(limits.step_tokens / limits.page_size / block) + 2  # two steps' worth
        sequence.outgoing = Transfer(
            ask.first,
            len(sequence.digests),
            ask.key,
            block,
            ask.kv_dtype,
            window,
            awaits_snapshot=bool(limits.snapshots),
        )
        self._exports[ask.key] = _Export(sequence, sequence.outgoing, peer)

    def _refusal(self, ask: Ask) -> str | None:
        if ask.version != (IMAGES_VERSION if ask.images else VERSION):
            return (
                f"the pools' releases differ: transfers are version {VERSION} for prefill, but {ask.version} for decode"
            )
        for name, ours in self._identity.items():
            if (theirs := ask.identity.get(name)) != ours and (name != TOWER or ask.images):
                return f"the pools serve different models: {name} is {ours} for prefill, but {theirs} for decode"
        images = self._scheduler.limits.images
        if images and any(each.tokens * images.merge**2 > images.max_patches for each in ask.images):
            return f"an image is over the prefill pool's limit of {images.max_patches} patches"
        if len(ask.tokens) + self._scheduler.limits.lookahead > (most := self._scheduler.limits.max_context):
            return f"the prompt is longer than the prefill pool's context of {most} tokens"

    def _close(self, own: _Export, failure: str) -> None:
        sequence, now = own.sequence, self._scheduler.clock()
        request, waited = sequence.request, (sequence.admitted or now) - sequence.arrived
        counts = sequence.rank, len(request.prompt), sequence.cached_tokens
        self._scheduler.prefilled.append(
            Prefilled(request.origin or Origin(), *counts, waited, now - sequence.arrived, failure)
        )
        del self._exports[own.transfer.key]
        self._scheduler.end(own.sequence.request.id)
        self._drop(own, Drop(own.transfer.key, 0, sys.maxsize))

    def _drop(self, own: _Export, drop: Drop) -> None:
        for host in self._holdings.hosts(own.sequence.rank):
            self._transport.send(host, drop)
