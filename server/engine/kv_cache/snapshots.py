"""One rank's snapshots of recurrent state: when they are taken, what they are called, and which are kept.

A request's working state has its slot's number. Snapshots come after those, and each is named as the page at whose end
it stands. A request takes one at the last page that each step crosses, and drops its previous one, unless that is at
the end of its prompt or where it parts from another. So the end of its reply has one too.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from ..plan import (
    COUNT_COLUMN,
    FOLDED_COLUMN,
    NAME_COLUMN,
    SNAPSHOT_AT_COLUMN,
    SNAPSHOT_COLUMN,
    SOURCE_COLUMN,
    SOURCE_NAME_COLUMN,
    Limits,
)
from ..sequence import Sequence
from .pages import BITS, Page, PagePool
from .prefix import stamp_of

FEWEST_PARTED_PAGES = 2  # that are computed again. A reply's last snapshot may trail its pages by one


class Snapshot(NamedTuple):
    """As the device knows it."""

    number: int
    name: int
    tokens: int


class Snapshots:
    """A request holds two at most, so with two for each slot there is always room."""

    def __init__(self, limits: Limits, reuses_prefixes: bool) -> None:
        self._limits, self._reuses_prefixes, self.pool = limits, reuses_prefixes, PagePool(limits.snapshots)
        self.kept: dict[
            bytes, int
        ] = {}  # since the last step was planned: those that are worth saving, with their tokens
        self._passing: dict[bytes, int] = {}  # likewise, those that their requests will drop
        # For the step that is being planned. What it reads or writes is not for another request until the next.
        self._writes: dict[tuple[int, int], int] = {}
        self._named: list[tuple[Page, bytes]] = []
        self._released: list[Page] = []

    def deepest(self, sequence: Sequence, pages: int) -> int:
        """The most of its first pages that a snapshot ends."""
        return next((count for count in range(pages, 0, -1) if sequence.digests[count - 1] in self.pool), 0)

    def note_partings(self, sequence: Sequence, others: Iterable[Sequence]) -> None:
        """With prompts that are still to be computed, so that it can start from their work."""
        for other in others:
            pairs = range(min(len(sequence.digests), len(other.digests)))
            shared = bisect.bisect_left(pairs, True, key=lambda at, own=other.digests: sequence.digests[at] != own[at])
            if (shared := min(shared, sequence.reusable // self._limits.page_size)) >= FEWEST_PARTED_PAGES:
                other.states.wanted.add(shared)

    def admit(self, sequence: Sequence) -> None:
        """It has its slot and its cached pages."""
        pages = self.deepest(sequence, sequence.stamped)
        found = self.pool.find(sequence.digests[pages - 1 : pages])
        self.pool.share(found)
        self._start_from(sequence, found[0] if found else None, pages)
        self._set(sequence, SNAPSHOT_AT_COLUMN, 0)
        sequence.states.wanted.add((sequence.length - (not sequence.outgoing)) // self._limits.page_size)

    def receive(self, sequence: Sequence, pages: int) -> Snapshot:
        """Makes room for one that the next step loads, and has the request start from it."""
        own = sequence.states
        self.pool.release([own.held] if own.held else [])
        own.held, (page,), digest = None, self.pool.allocate(range(1)), sequence.digests[pages - 1]
        self._named.append((page, digest))
        self._start_from(sequence, page, pages)
        return self._describe(page, digest, pages)

    def cut(self, sequence: Sequence, count: int) -> int:
        """How many of its next tokens one chunk may have, as that takes one snapshot at most."""
        own, size, start = sequence.states, self._limits.page_size, sequence.computed
        if own.is_starting and sequence.stamped - start // size >= FEWEST_PARTED_PAGES:
            own.wanted.add(sequence.stamped)
        ends = sorted(pages * size for pages in own.wanted if start < pages * size <= start + count)
        return ends[1] - 1 - start if len(ends) > 1 else count

    def add_chunk(self, sequence: Sequence) -> None:
        """The next step computes it, and stamps its pages."""
        own, size = sequence.states, self._limits.page_size
        start, own.folded = own.folded, sequence.computed - sequence.is_decoding
        crossed = range(start // size + 1, own.folded // size + 1)
        if own.is_starting and not self.to_export(sequence):
            self._hold(sequence, None, 0)
        own.is_starting = False
        if crossed and self._begin(sequence, next(iter(own.wanted.intersection(crossed)), crossed[-1])):
            self._finish(sequence)

    def add_decode(self, sequence: Sequence) -> None:
        """The host knows only between which lengths the next step starts. The device tells when it passes the page."""
        own, size, least = sequence.states, self._limits.page_size, sequence.length - 1
        before = min(own.folded, least + max(sequence.tokens_in_flight - sequence.rows, 0))
        own.folded = least + sequence.tokens_in_flight
        if not own.taking and before // size < own.folded // size:
            self._begin(sequence, before // size + 1)
        if own.taking and own.taking_at <= min(least // size, sequence.stamped):
            self._finish(sequence)

    def free(self, sequence: Sequence) -> None:
        """No step that is still to be sent has it, so others may have its snapshots at once."""
        own = sequence.states
        self._keep(own.last)
        self.pool.release([page for page in (own.held, own.taking) if page])
        own.held, own.taking, own.last = None, None, b""

    def to_export(self, sequence: Sequence) -> Snapshot | None:
        """The one at the end of its `outgoing` pages, if the next step ends with that in place."""
        own = sequence.states
        if sequence.outgoing and own.held and own.held_at == sequence.outgoing.end:
            return self._describe(own.held, sequence.digests[own.held_at - 1], own.held_at)

    def find(self, digest: bytes, tokens: int) -> Snapshot:
        (page,) = self.pool.find([digest])
        return self._describe(page, digest, tokens // self._limits.page_size)

    def take_writes(self) -> list[int]:
        """Once a step is planned."""
        for page, digest in self._named if self._reuses_prefixes else ():
            self.pool.cache(page, digest)
        self.pool.release(self._released[::-1])
        writes = [number for (row, column), value in self._writes.items() for number in (row, column & BITS, value)]
        self._writes, self._named, self._released = {}, [], []
        return writes

    def _start_from(self, sequence: Sequence, page: Page | None, pages: int) -> None:
        own = sequence.states
        sequence.computed = own.folded = pages * self._limits.page_size
        own.is_starting = True
        self._hold(sequence, page, pages)
        self._set(sequence, FOLDED_COLUMN, sequence.computed)
        if page:
            index, name, _ = self._describe(page, digest := sequence.digests[pages - 1], pages)
            self._set(sequence, SOURCE_COLUMN, index)
            self._set(sequence, SOURCE_NAME_COLUMN, name)
            self._passing.pop(digest, None)
            self.kept[digest] = sequence.computed

    def _begin(self, sequence: Sequence, pages: int) -> bool:
        """Tells the device to take one after so many pages, unless it is of no use."""
        own, digests = sequence.states, sequence.digests[pages - 1 : pages]
        if not (sequence.outgoing and pages == sequence.outgoing.end):
            if digests and digests[0] in self.pool and pages in own.wanted:
                self._keep(digests[0])
            if not self._reuses_prefixes or (digests and digests[0] in self.pool):
                return False
        (own.taking,), own.taking_at = self.pool.allocate(range(1)), pages
        index = self._limits.slots + own.taking[0]
        self._writes[index, COUNT_COLUMN] = 0
        self._set(sequence, SNAPSHOT_COLUMN, index)
        self._set(sequence, SNAPSHOT_AT_COLUMN, pages * self._limits.page_size)
        return True

    def _finish(self, sequence: Sequence) -> None:
        """Names the one that it is taking, which is final once the next step has run."""
        own = sequence.states
        assert own.taking
        page, own.taking, digest = own.taking, None, sequence.digests[own.taking_at - 1]
        index, name, tokens = self._describe(page, digest, own.taking_at)
        self._writes[index, NAME_COLUMN] = name
        self._named.append((page, digest))
        if sequence.outgoing and own.taking_at == sequence.outgoing.end:
            self._hold(sequence, page, own.taking_at)
        else:
            self._released.append(page)
        if self._passing.pop(own.last, None):
            self.pool.forget([own.last])
        own.last = digest
        if own.taking_at in own.wanted or digest not in self.pool:
            self._passing[digest] = tokens
        if own.taking_at in own.wanted:
            self._keep(digest)

    def _keep(self, digest: bytes) -> None:
        if tokens := self._passing.pop(digest, None):
            self.kept[digest] = tokens

    def _hold(self, sequence: Sequence, page: Page | None, pages: int) -> None:
        own = sequence.states
        self._released += [own.held] if own.held else []
        own.held, own.held_at = page, pages

    def _describe(self, page: Page, digest: bytes, pages: int) -> Snapshot:
        number, tag = page
        return Snapshot(self._limits.slots + number, (tag + stamp_of(digest)) & BITS, pages * self._limits.page_size)

    def _set(self, sequence: Sequence, column: int, value: int) -> None:
        assert sequence.slot is not None
        self._writes[sequence.slot, column] = value
