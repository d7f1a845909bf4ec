"""Decides which pages go to the tiers, and which come back. Imports no JAX, and never sees a page's bytes.

Host memory adds to the pool: a page is saved there when it nears eviction, and once the device has it again, that copy
is the first to go. Disk and a shared store are for other processes too, so they get each page as it is filled.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from ..kv_cache.connector import KVConnector
from ..plan import TIER_BLOCKS
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, Transfer
from .carrier import Carrier
from .index import Index
from .snapshots import SnapshotTiers
from .tier import Tier

HOST, DISK, STORE = "host", "disk", "store"
HEADROOM = 1 / 8  # of the pool, saved before anyone asks for it, so that most admissions wait for no copy


@dataclass
class _Backlog:
    """One rank's pages that are still to be saved. Some may have left its pool since."""

    idle: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # for host memory, in the pool's own order
    filled: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # for the lower tiers, by age
    is_due: bool = False  # a request has ended, so even part of a block goes


@dataclass
class _Load:
    sequence: Sequence
    transfer: Transfer
    asked: int  # the first page that no tier has been asked for
    blocks: dict[int, Tier] = field(default_factory=dict)  # being read, or staged


class Tiers(KVConnector):
    def __init__(
        self,
        scheduler: Scheduler,
        indexes: dict[str, Index | None],
        page_bytes: int,
        carrier: Carrier | None = None,
        snapshot_bytes: int = 0,
    ) -> None:
        """`indexes` are by tier, the nearest first. What none holds is left to the scheduler's present connector."""
        self._scheduler, self._limits, self._behind = scheduler, scheduler.limits, scheduler.connector
        self._page_bytes, self._carrier = page_bytes, carrier or Carrier()
        self._tiers = {name: Tier(name, index, self._carrier, scheduler.clock) for name, index in indexes.items()}
        self._snapshots = SnapshotTiers(scheduler, self._up, snapshot_bytes, self._carrier)
        self._indexes = [index for index in indexes.values() if index]
        self._host, self._backlogs = self._tiers.get(HOST), [_Backlog() for _ in scheduler.ranks]
        self._loads: dict[bytes, _Load] = {}
        self._loaded: set[bytes] = set()  # by the step that is being planned
        self._keys = (b"%d" % number for number in itertools.count())
        most = min(int(HEADROOM * self._limits.pages), self._limits.pages_for(self._limits.max_context))
        self._headroom = most + self._limits.slots  # each stream may want a page in any step
        scheduler.totals.tiers = {name: tier.stats for name, tier in self._tiers.items()}

    @property
    def is_saving(self) -> bool:
        lower = self._lower()
        is_waiting = self._snapshots.is_saving or any(each.filled for each in self._backlogs)
        return any(tier.writing or is_waiting for tier in lower)

    def count_held(self, sequence: Sequence, first: int) -> int:
        wanted, count = sequence.digests[first : sequence.reusable // self._limits.page_size], 0
        while index := next((index for index in self._indexes if count < len(wanted) and wanted[count] in index), None):
            count += len(list(itertools.takewhile(index.__contains__, itertools.islice(wanted, count, None))))
        return count

    def look_up(self, sequence: Sequence, first: int) -> Transfer | None:
        end = first + self.count_held(sequence, first)
        if any(not tier.index for tier in self._lower()):
            end = min(len(sequence.digests), sequence.reusable // self._limits.page_size)
        self._note_in_use(sequence.rank, sequence.digests[:first])
        if end == first:
            return self._look_further(sequence, first)
        transfer = Transfer(first, end, next(self._keys), is_tiered=True)
        self._loads[transfer.key] = _Load(sequence, transfer, first)
        self._read_ahead()
        return transfer

    def load(self, transfer: Transfer, first: int, count: int) -> None:
        if not transfer.is_tiered:
            return self._behind.load(transfer, first, count)
        if not count:
            return self._snapshots.load(transfer)
        own, tokens = self._loads[transfer.key], count * self._limits.page_size
        own.blocks.pop(first).stats.loaded_tokens += tokens
        own.sequence.cached_tokens += 0 if own.sequence.is_resumed or self._limits.snapshots else tokens
        self._loaded.update(digests := own.sequence.digests[first : first + count])
        self._note_in_use(own.sequence.rank, digests)

    def go_on(self, sequence: Sequence, ended: Transfer) -> Transfer | None:
        if ended.key in self._loads:
            return self._look_further(sequence, ended.next)
        return self._behind.look_up(sequence, ended.next) if ended.is_tiered else None

    def save(self, transfer: Transfer, first: int, count: int) -> None:
        self._behind.save(transfer, first, count)

    def note_filled(self, rank: int, digests: Iterable[bytes]) -> None:
        if self._lower():
            self._backlogs[rank].filled |= {digest: None for digest in digests if digest not in self._loaded}

    def note_kept(self, rank: int, snapshots: dict[bytes, int]) -> None:
        self._snapshots.note_kept(rank, snapshots)

    def note_freed(self, sequence: Sequence) -> None:
        backlog, digests = self._backlogs[sequence.rank], sequence.digests[: sequence.stamped]
        last_first, backlog.is_due = digests[::-1], True  # so that a prefix is evicted from its end
        for digest in last_first if self._host else ():
            backlog.idle[digest] = None
            backlog.idle.move_to_end(digest)
        for tier in self._lower():
            tier.touch(last_first)
            if tier.index:
                backlog.filled |= dict.fromkeys(filter(tier.lacks, digests))

    def begin_step(self) -> None:
        self._loaded.clear()
        self._snapshots.begin_step(self._keys.__next__)
        for rank in range(self._limits.ranks):
            self._write_through(rank)
            self._save_coldest(rank, self._headroom)

    def may_evict(self, sequence: Sequence, hits: int, pages: int) -> bool:
        idle = self._backlogs[sequence.rank].idle
        held = sequence.digests[hits : hits + self.count_held(sequence, hits)]
        for index in self._indexes:  # or what is saved to make room for it could push out its own pages
            index.touch(reversed(held))
        while not self._is_clear(sequence.rank, wanted := pages - sum(map(idle.__contains__, sequence.digests[:hits]))):
            if not self._save_coldest(sequence.rank, wanted):
                return False
        return True

    def reset(self, with_disk: bool) -> list[str]:
        if with_disk and STORE in self._tiers:
            raise ValueError("other replicas share the --kv-store, so only its own tools can empty it")
        self._backlogs = [_Backlog() for _ in self._backlogs]
        kept = [name for name in self._tiers if name != HOST and not with_disk]
        for name in self._tiers.keys() - kept:
            self._tiers[name].empty()
        return kept

    def poll(self) -> None:
        self._behind.poll()
        self._snapshots.poll()
        for key, own in list(self._loads.items()):
            for first, tier in own.blocks.items():
                if first < own.transfer.end and first not in own.transfer.landed and self._carrier.is_stuck(tier.name):
                    own.transfer.end = first
                    tier.count_fault("timeout")
            if own.sequence.incoming is not own.transfer:
                del self._loads[key]
                for first in own.transfer.landed:
                    self._carrier.drop(key, first)
        self._read_ahead()
        for tier in self._tiers.values():
            tier.update_stats()

    def _look_further(self, sequence: Sequence, pages: int) -> Transfer | None:
        """Once it has what pages the tiers could give."""
        snapshot = self._limits.snapshots and self._snapshots.look_up(sequence, pages, next(self._keys))
        return snapshot or self._behind.look_up(sequence, pages)

    def _read_ahead(self) -> None:
        """Only so many blocks, as each waits on the device; and slow tiers leave some of that room to host memory."""
        up = self._up()
        room = TIER_BLOCKS - sum(len(own.blocks) for own in self._loads.values())
        for own in sorted(self._loads.values(), key=lambda own: own.sequence.request.is_queued):
            transfer = own.transfer
            while (first := own.asked) < transfer.end:
                wanted = own.sequence.digests[first : min(first + self._limits.block_pages, transfer.end)]
                tier, run = next(itertools.groupby(wanted, partial(_nearest, up)))
                if not tier:
                    transfer.end = first
                if not tier or room <= (0 if tier is self._host else TIER_BLOCKS // 4):
                    break
                digests, own.blocks[first] = list(run), tier
                own.asked, room = first + len(digests), room - 1
                self._carrier.read(tier.name, transfer.key, first, digests, partial(self._on_read, own, first, digests))

    def _on_read(self, own: _Load, first: int, digests: list[bytes], count: int, fault: str) -> None:
        transfer, tier = own.transfer, own.blocks[first]
        doubted = []
        if count < len(digests) and first + count < transfer.end:
            doubted, transfer.end = own.sequence.digests[first + count : transfer.end], first + count
        tier.note_unread(doubted, fault)
        if count and transfer.key in self._loads:
            transfer.landed[first] = count
        elif count:
            self._carrier.drop(transfer.key, first)

    def _note_in_use(self, rank: int, digests: list[bytes]) -> None:
        if self._host and self._host.index:
            self._host.index.spare(digests)
            for digest in digests:
                self._backlogs[rank].idle.pop(digest, None)

    def _is_clear(self, rank: int, pages: int) -> bool:
        """Whether host memory has all that the next so many allocations would evict."""
        idle = self._backlogs[rank].idle
        return not idle or self._scheduler.ranks[rank].cache.pool.evenly_available - len(idle) >= pages

    def _save_coldest(self, rank: int, pages: int) -> bool:
        """False if too many blocks are on their way. It goes a block further than it must, so that most are full."""
        host, idle, size = self._host, self._backlogs[rank].idle, self._limits.block_pages
        pool = self._scheduler.ranks[rank].cache.pool
        while host and host.index and not self._is_clear(rank, pages):
            if host.writing >= TIER_BLOCKS:
                return False
            block = []
            while len(block) < size and not self._is_clear(rank, pages + size):
                digest, _ = idle.popitem(last=False)
                if digest in host.index:
                    host.index.touch([digest])
                elif digest in pool:
                    block.append(digest)
                    host.reserve([digest], self._page_bytes)
            self._copy_out(rank, block, {HOST: [digest for digest in block if digest in host.index]})
        return True

    def _write_through(self, rank: int) -> None:
        backlog, size = self._backlogs[rank], self._limits.block_pages
        if len(backlog.filled) < size and not backlog.is_due:
            return
        filled, pool, lower = backlog.filled, self._scheduler.ranks[rank].cache.pool, self._lower()
        while len(filled) > self._limits.pages or (filled and next(iter(filled)) not in pool):
            digest, _ = filled.popitem(last=False)
            for tier in (tier for tier in lower if tier.lacks(digest)):
                tier.stats.faults["dropped"] += 1
        while len(filled) >= (1 if backlog.is_due else size) and lower:
            if any(tier.writing >= TIER_BLOCKS for tier in lower):
                return
            block = []
            while filled and len(block) < size:
                digest, _ = filled.popitem(last=False)
                block += [digest] * (digest in pool and any(tier.lacks(digest) for tier in lower))
            wanted = {tier.name: tier.reserve(block, self._page_bytes) for tier in lower}
            if (host := self._host) and host.index:  # they cost no further copy now
                wanted[HOST] = host.reserve(block, self._page_bytes)
                host.index.spare(wanted[HOST])
            self._copy_out(rank, block, wanted)
        backlog.is_due = False

    def _copy_out(self, rank: int, block: list[bytes], wanted: dict[str, list[bytes]]) -> None:
        if wanted := {name: digests for name, digests in wanted.items() if digests}:
            for name in wanted:
                self._tiers[name].writing += 1
            self._scheduler.ranks[rank].cache.copy_out(key := next(self._keys), block)
            self._carrier.write(key, block, wanted, partial(self._on_written, wanted))

    def _on_written(self, wanted: dict[str, list[bytes]], name: str, lost: list[bytes], fault: str) -> None:
        tier = self._tiers[name]
        tier.writing -= 1
        tier.stats.saved_tokens += (len(wanted[name]) - len(lost)) * self._limits.page_size
        tier.note_unwritten(lost, self._page_bytes, fault)

    def _up(self) -> list[Tier]:
        return [tier for tier in self._tiers.values() if tier.is_up]

    def _lower(self) -> list[Tier]:
        return [tier for tier in self._up() if tier is not self._host]


def _nearest(tiers: list[Tier], digest: bytes) -> Tier | None:
    """A shared store may have anything."""
    return next((tier for tier in tiers if not tier.index or digest in tier.index), None)
