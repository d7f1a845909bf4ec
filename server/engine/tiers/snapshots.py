"""Decides which snapshots of recurrent state go to the tiers, and which come back. Imports no JAX.

The device keeps few of them, so each that is worth keeping goes to every tier at once.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..plan import TIER_SNAPSHOTS
from ..scheduler.scheduler import Scheduler
from ..sequence import Sequence, Transfer
from .carrier import Carrier
from .tier import Tier


@dataclass
class _Load:
    sequence: Sequence
    transfer: Transfer
    attempts: list[tuple[Tier, list[int]]]  # each with the counts of pages at which it may have one, the deepest first
    reading: Tier | None = None


class SnapshotTiers:
    def __init__(self, scheduler: Scheduler, up: Callable[[], list[Tier]], size: int, carrier: Carrier) -> None:
        """`up` gives the tiers that answer, and `size` is a snapshot's in bytes."""
        self._scheduler, self._up, self._size, self._carrier = scheduler, up, size, carrier
        self._backlog: OrderedDict[tuple[int, bytes], int] = OrderedDict()  # by rank and digest: its tokens
        self._writing: list[Tier] = []
        self._loads: dict[bytes, _Load] = {}

    @property
    def is_saving(self) -> bool:
        return any(tier in self._writing or self._backlog for tier in self._up())

    def note_kept(self, rank: int, snapshots: dict[bytes, int]) -> None:
        self._backlog |= {(rank, digest): tokens for digest, tokens in snapshots.items()}
        while len(self._backlog) > self._scheduler.limits.ranks * self._scheduler.limits.snapshots:
            self._backlog.popitem(last=False)

    def begin_step(self, keys: Callable[[], bytes]) -> None:
        while self._backlog and (up := self._up()) and max(map(self._writing.count, up)) < TIER_SNAPSHOTS:
            (rank, digest), tokens = self._backlog.popitem(last=False)
            cache, name = self._scheduler.ranks[rank].cache, _name(digest)
            assert cache.snapshots
            for tier in up:
                tier.touch([name])
            if digest in cache.snapshots.pool and (wanted := [t for t in up if t.reserve([name], self._size)]):
                self._writing += wanted
                cache.copy_out_snapshot(key := keys(), digest, tokens)
                done = partial(self._on_written, {tier.name: tier for tier in wanted})
                self._carrier.write(key, [name], {tier.name: [name] for tier in wanted}, done)

    def look_up(self, sequence: Sequence, pages: int, key: bytes) -> Transfer | None:
        """For one that is deeper than the request's own, among the pages that it has."""
        up, attempts, unindexed = self._up(), list[tuple[Tier, list[int]]](), list[int]()
        for count in range(pages, sequence.computed // self._scheduler.limits.page_size, -1):
            name = _name(sequence.digests[count - 1])
            if attempts := [(tier, [count]) for tier in up if not tier.lacks(name)]:
                break
            unindexed.append(count)
        if attempts := [(tier, unindexed) for tier in up if not tier.index and unindexed] + attempts:
            transfer = Transfer(pages, pages, key, is_tiered=True, awaits_snapshot=True)
            self._loads[key] = _Load(sequence, transfer, attempts)
            return transfer

    def load(self, transfer: Transfer) -> None:
        own = self._loads.pop(transfer.key)
        assert own.reading
        own.reading.stats.loaded_snapshots += 1
        if not own.sequence.is_resumed:
            own.sequence.cached_tokens = own.sequence.computed

    def poll(self) -> None:
        for key, own in list(self._loads.items()):
            transfer = own.transfer
            if own.reading and not transfer.landed and self._carrier.is_stuck(own.reading.name):
                own.reading.count_fault("timeout")
                own.attempts, own.reading = [], None
            if not (own.reading or own.attempts) or own.sequence.incoming is not transfer:
                transfer.awaits_snapshot = False
                del self._loads[key]
                for pages in transfer.landed:
                    self._carrier.drop(key, pages)
            elif not own.reading and sum(bool(each.reading) for each in self._loads.values()) < TIER_SNAPSHOTS:
                own.reading, counts = own.attempts.pop(0)
                names = {count: _name(own.sequence.digests[count - 1]) for count in counts}
                self._carrier.read_snapshot(
                    own.reading.name, key, names, partial(self._on_read, own, own.reading, names)
                )

    def _on_read(
        self, own: _Load, tier: Tier, names: dict[int, bytes], pages: int, is_staged: bool, fault: str
    ) -> None:
        is_wanted = own.transfer.key in self._loads
        if is_staged and is_wanted:
            own.transfer.landed[pages] = 0
        elif is_staged:
            self._carrier.drop(own.transfer.key, pages)
        else:
            own.reading = None
            tier.note_unread([names[pages]], fault)

    def _on_written(self, tiers: dict[str, Tier], name: str, lost: list[bytes], fault: str) -> None:
        self._writing.remove(tier := tiers[name])
        tier.stats.saved_snapshots += not lost
        tier.note_unwritten(lost, self._size, fault)


def _name(digest: bytes) -> bytes:
    """Its page has the digest itself."""
    return digest[::-1]
