"""One rank's slots and pages: who holds them, what they are called, and what the device must be told of that."""

import bisect
import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..plan import NONCE_COLUMN, PAGES_COLUMN, TAG_COLUMN, WRITTEN_COLUMN, Limits
from ..sequence import Sequence, Transfer
from .connector import KVConnector
from .pages import BITS, Page, PagePool
from .prefix import next_digest, stamp_of, stamps_of
from .snapshots import Snapshot, Snapshots


@dataclass(frozen=True)
class Block:
    transfer: Transfer
    rank: int
    slot: int
    first: int
    count: int
    stamps: list[int]  # of an import, as are its token ids
    tokens: Iterable[int]
    snapshot: Snapshot | None = None  # in place of pages


class Save(NamedTuple):
    """Cached pages, of any requests or of none."""

    key: bytes
    pages: list[int]
    tags: list[int]  # with their stamps
    snapshot: Snapshot | None = None  # in place of pages


@dataclass
class CacheUpdates:
    """For one step."""

    writes: list[int] = field(default_factory=list)  # in threes: a slot, a column, the value
    tables: list[np.ndarray] = field(default_factory=list)  # more writes, [N, 3], of which admission makes thousands
    stamps: list[int] = field(default_factory=list)  # in threes: a slot, a place in its table, the stamp
    imports: list[Block] = field(default_factory=list)
    exports: list[Block] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    filled: dict[bytes, Page] = field(default_factory=dict)
    kept: dict[bytes, int] = field(default_factory=dict)  # as in Snapshots


class KVCacheManager:
    def __init__(self, limits: Limits, reuses_prefixes: bool) -> None:
        self.limits, self.reuses_prefixes, self.connector = limits, reuses_prefixes, KVConnector()
        self.snapshots = Snapshots(limits, reuses_prefixes) if limits.snapshots else None
        self.pool = PagePool(limits.pages, limits.cp, self.snapshots and self.snapshots.pool.forget)
        self.free_slots = list(reversed(range(limits.slots)))
        self.updates, self._nonces = CacheUpdates(), random.Random(0)

    def count_cached(self, sequence: Sequence) -> int:
        """By bisection, which is right as long as prefixes have been evicted from their ends."""
        most = min(len(sequence.digests), sequence.reusable // self.limits.page_size)
        return bisect.bisect_left(sequence.digests, True, hi=most, key=lambda digest: digest not in self.pool)

    def count_reusable(self, sequence: Sequence) -> int:
        """About how many of its tokens need not be computed."""
        pages = self.count_cached(sequence)
        held = self.connector.count_held(sequence, pages)
        return (
            self.snapshots.deepest(sequence, pages) if self.snapshots and not held else pages + held
        ) * self.limits.page_size

    def match(self, sequence: Sequence) -> list[Page]:
        """The cached pages that it can start from."""
        return self.pool.find(sequence.digests[: sequence.reusable // self.limits.page_size])

    def admit(self, sequence: Sequence, hits: list[Page]) -> None:
        """Gives it a slot, those pages, and new ones for the rest of its tokens. There must be room."""
        sequence.slot, sequence.nonce = self.free_slots.pop(), self._nonces.getrandbits(32)
        sequence.stamped, sequence.computed = len(hits), len(hits) * self.limits.page_size
        self.pool.share(hits)
        sequence.pages = hits + self.pool.allocate(range(len(hits), self.limits.pages_for(sequence.length)))
        numbers, tags = np.fromiter(itertools.chain(*sequence.pages), np.int64).reshape(-1, 2).T
        places, stamps = np.arange(len(tags)), np.zeros_like(tags)
        stamps[: len(hits)] = stamps_of(sequence.digests[: len(hits)])
        writes = _entry(sequence, places, numbers, tags, stamps)
        each = np.stack(np.broadcast_arrays(*writes), axis=1).reshape(-1, 3, 3)
        self.updates.tables += each[:, :2].reshape(-1, 3), each[len(hits) :, 2]  # a shared page keeps its tag
        self.updates.writes += sequence.slot, NONCE_COLUMN, sequence.nonce
        if self.snapshots:
            self.snapshots.admit(sequence)
        sequence.is_resumed = sequence.admitted is not None
        if not sequence.is_resumed:
            sequence.cached_tokens = sequence.computed
        sequence.incoming = self.connector.look_up(sequence, len(hits))

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Gives it the pages that it lacks for a context of that length: all of them, or none."""
        missing = range(len(sequence.pages), self.limits.pages_for(min(tokens, sequence.longest)))
        if not missing:
            return True
        if not self.pool.has_room(missing):
            return False
        for page in self.pool.allocate(missing):
            self.updates.writes += _entry(sequence, len(sequence.pages), *page, 0)
            sequence.pages.append(page)
        return True

    def commit(self, sequence: Sequence, tokens: int) -> None:
        """Names and stamps the pages that so many tokens fill. They must be final once the next step has run."""
        assert sequence.slot is not None
        while sequence.stamped < min(tokens, sequence.length - self.limits.lookahead) // self.limits.page_size:
            self.updates.stamps += sequence.slot, sequence.stamped, self._next_stamp(sequence)

    def add_chunk(self, sequence: Sequence) -> None:
        """The next step computes it up to `computed`."""
        assert sequence.slot is not None
        if self.snapshots and sequence.states.is_starting:
            self.updates.writes += sequence.slot, WRITTEN_COLUMN, sequence.stamped * self.limits.page_size
        self.commit(sequence, sequence.computed)
        if self.snapshots:
            self.snapshots.add_chunk(sequence)

    def forget(self, digests: list[bytes]) -> None:
        self.pool.forget(digests)
        if self.snapshots:
            self.snapshots.pool.forget(digests)

    def forget_all(self) -> None:
        self.pool.forget_all()
        if self.snapshots:
            self.snapshots.pool.forget_all()

    def free(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.connector.note_freed(sequence)
        if self.snapshots:
            self.snapshots.free(sequence)
        self.free_slots.append(sequence.slot)
        self.pool.release(sequence.pages)
        sequence.slot, sequence.pages, sequence.computed, sequence.stamped = None, [], 0, 0
        sequence.incoming = None

    def load(self, sequence: Sequence, transfer: Transfer) -> None:
        """Has the next step take the blocks that have landed."""
        size = self.limits.page_size
        while (first := transfer.next) < transfer.end and (count := transfer.landed.pop(first, 0)):
            stamps = [self._next_stamp(sequence) for _ in range(count)]
            tokens = sequence.tokens(first * size, (first + count) * size)
            self.updates.imports.append(_take(sequence, transfer, count, stamps, tokens))
            self.connector.load(transfer, first, count)
        if not self.snapshots:
            sequence.computed = transfer.next * size
        elif transfer.next == transfer.end and transfer.awaits_snapshot and transfer.landed:
            (pages, _), transfer.awaits_snapshot = transfer.landed.popitem(), False
            self.updates.imports.append(_snapshot(sequence, transfer, pages, self.snapshots.receive(sequence, pages)))
            self.connector.load(transfer, pages, 0)
        sequence.incoming = self.connector.go_on(sequence, transfer) if transfer.is_done else transfer

    def save(self, sequence: Sequence, transfer: Transfer) -> None:
        """Has the next step copy out the blocks that are complete, as far as there is credit."""
        while transfer.credit and len(self.updates.exports) < self.limits.blocks_per_step:
            first, count = transfer.next, min(transfer.block_pages, transfer.end - transfer.next)
            if not 0 < count <= sequence.stamped - first:
                break
            self.updates.exports.append(_take(sequence, transfer, count, [], ()))
            transfer.credit -= 1
            self.connector.save(transfer, first, count)
        is_due = transfer.next == transfer.end and transfer.awaits_snapshot
        is_first = is_due and not any(block.snapshot for block in self.updates.exports)  # each is large
        if is_first and self.snapshots and (snapshot := self.snapshots.to_export(sequence)):
            transfer.awaits_snapshot = False
            self.updates.exports.append(_snapshot(sequence, transfer, transfer.end, snapshot))
            self.connector.save(transfer, transfer.end, 0)

    def copy_out(self, key: bytes, digests: list[bytes]) -> None:
        """Has the next step begin by copying these cached pages, which are final. So that same step may reuse them."""
        pages = self.pool.find(digests)
        tags = [(tag + stamp_of(digest)) & BITS for (_, tag), digest in zip(pages, digests, strict=True)]
        self.updates.saves.append(Save(key, [number for number, _ in pages], tags))

    def copy_out_snapshot(self, key: bytes, digest: bytes, tokens: int) -> None:
        assert self.snapshots
        self.updates.saves.append(Save(key, [], [], self.snapshots.find(digest, tokens)))

    def take_updates(self) -> CacheUpdates:
        """Only now are filled pages shared: the device checks a step's readers before that step's writers stamp."""
        updates, self.updates = self.updates, CacheUpdates()
        for digest, page in updates.filled.items() if self.reuses_prefixes else ():
            self.pool.cache(page, digest)
        if self.snapshots:
            updates.writes += self.snapshots.take_writes()
            updates.kept, self.snapshots.kept = self.snapshots.kept, {}
        return updates

    def _next_stamp(self, sequence: Sequence) -> int:
        place, digests, size = sequence.stamped, sequence.digests, self.limits.page_size
        if place == len(digests):
            tokens = sequence.tokens(place * size, (place + 1) * size + self.limits.lookahead)
            digests.append(next_digest(digests, sequence.request.scope, tokens, place * size, sequence.request.images))
        self.updates.filled[digests[place]] = sequence.pages[place]
        sequence.stamped += 1
        return stamp_of(digests[place])


def _entry(sequence: Sequence, place: Any, number: Any, tag: Any, stamp: Any) -> tuple[Any, ...]:
    """The three writes that put a page in a table, for numbers or arrays. runner/tables.py says what is expected."""
    slot, column, expected = sequence.slot, PAGES_COLUMN + 2 * place, (tag + stamp + sequence.nonce + place) & BITS
    return slot, column, number, slot, column + 1, expected, number, TAG_COLUMN & BITS, tag


def _snapshot(sequence: Sequence, transfer: Transfer, pages: int, snapshot: Snapshot) -> Block:
    assert sequence.slot is not None
    return Block(transfer, sequence.rank, sequence.slot, pages, 0, [], (), snapshot)


def _take(sequence: Sequence, transfer: Transfer, count: int, stamps: list[int], tokens: Iterable[int]) -> Block:
    assert sequence.slot is not None
    transfer.next += count
    return Block(transfer, sequence.rank, sequence.slot, transfer.next - count, count, stamps, tokens)
