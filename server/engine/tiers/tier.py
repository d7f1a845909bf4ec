"""One tier as the engine's loop knows it: what it holds, and what has gone wrong with it. Imports no JAX."""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ..messages import TierStats
from .carrier import Carrier
from .index import Index

log = logging.getLogger(__name__)

REST_SECONDS = 30.0  # for which a shared store is left alone after it has failed


@dataclass(eq=False)
class Tier:
    name: str
    index: Index | None  # a shared store has its own
    carrier: Carrier
    clock: Callable[[], float]
    stats: TierStats = field(default_factory=TierStats)
    writing: int = 0  # blocks of pages
    rests_until: float = -math.inf

    @property
    def is_up(self) -> bool:
        return self.clock() >= self.rests_until and not self.carrier.is_stuck(self.name)

    def lacks(self, digest: bytes) -> bool:
        return not self.index or digest not in self.index

    def touch(self, digests: list[bytes]) -> None:
        self.carrier.touch(self.name, digests)
        if self.index:
            self.index.touch(digests)

    def reserve(self, digests: list[bytes], size: int) -> list[bytes]:
        """Those that it lacked and now has room for. They count as held at once, since reads wait for writes."""
        new, index = list(filter(self.lacks, digests)), self.index
        if not index:
            return new
        if evicted := [key for digest in new for key in index.add(digest, size)]:
            self.carrier.delete(self.name, evicted)
        return list(filter(index.__contains__, new))

    def empty(self) -> None:
        assert self.index
        for keys in itertools.batched(self.index.evict(self.index.used), 256):  # one long call would count as stuck
            self.carrier.delete(self.name, list(keys))

    def update_stats(self) -> None:
        self.stats.is_up = self.is_up
        if self.index:
            self.stats.used_bytes, self.stats.capacity_bytes = self.index.used, self.index.capacity

    def note_unread(self, digests: list[bytes], fault: str) -> None:
        """It could not give the first of these. A crash or a cleaner takes many files, so the rest are doubted too."""
        if fault:
            self.count_fault(fault)
        if self.index and digests:
            self.index.discard(digests)
            self.carrier.delete(self.name, digests)
        elif fault == "damaged":
            self.carrier.delete(self.name, digests[:1])

    def note_unwritten(self, digests: list[bytes], size: int, fault: str) -> None:
        if fault:
            self.count_fault(fault)
        if self.index and digests:
            self.index.discard(digests)
            stale = self.index.evict(len(digests) * size) if fault == "full" else []  # or they stay for ever
            self.carrier.delete(self.name, digests + stale)

    def count_fault(self, fault: str) -> None:
        self.stats.faults[fault] += 1
        if self.stats.faults[fault] == 1:
            log.warning("The %s tier had a fault (%s). Its pages are computed again; see the metrics", self.name, fault)
        if not self.index and fault in ("failed", "timeout"):
            self.rests_until = self.clock() + REST_SECONDS
