"""Scheduling within one data-parallel rank: who runs, for how many tokens, in which slot and pages."""

import bisect
import random
from collections import OrderedDict

import numpy as np

from .pages import Page, PagePool
from .plan import LAST_SAMPLED, Limits, settings_columns
from .prefix import extend_digests, stamp_of
from .sequence import Sequence, Transfer
from .work import Block, Work


class Rank:
    """First come, first served. When pages run out, the newest request gives way, and later resumes from the cache."""

    def __init__(self, limits: Limits, reuses_prefixes: bool, fewest_fetched: float) -> None:
        """A request that lacks `fewest_fetched` tokens or more, in whole pages, waits for them from another pool."""
        self.limits, self._reuses_prefixes, self._fewest_fetched = limits, reuses_prefixes, fewest_fetched
        self.pool = PagePool(limits.pages)
        self.free_slots = list(reversed(range(limits.slots)))
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self.fetching: list[Sequence] = []  # newly so, for the importer to take
        self.admitted_pages = 0  # new ones, since start-up
        self._nonces = random.Random(0)

    @property
    def load(self) -> int:
        return len(self.waiting) + len(self.running)

    def has_room(self, pages: int) -> bool:
        return self.load < self.limits.slots and pages + self.load < self.pool.available

    def count_cached(self, sequence: Sequence) -> int:
        """By bisection, which is right as long as prefixes have been evicted from their ends."""
        return bisect.bisect_left(sequence.digests, True, key=lambda digest: digest not in self.pool)

    def schedule(self, now: float) -> Work:
        work = Work()
        for sequence in list(self.running):
            if sequence.incoming:
                self._import(sequence, sequence.incoming, work)
            if sequence in self.running and sequence.needs_more and self._has_budget(work):
                self._grow(sequence, work)
                if sequence in self.running:
                    self._advance(sequence, work)
        for sequence in list(self.waiting) if self.free_slots and not work.preemptions else ():
            if self._awaits_another(sequence):
                continue
            if not self._has_budget(work) or (hits := self._hits_if_admissible(sequence, work)) is None:
                break
            self._admit(sequence, hits, work, now)
            if sequence.needs_more:
                self._advance(sequence, work)
        for sequence in self.running if self.limits.role == "prefill" else ():
            if sequence.outgoing:
                self._export(sequence, sequence.outgoing, work)
        # Only now: the device checks a step's readers before it knows whether that step's writers may stamp.
        for digest, page in work.filled.items():
            self.pool.cache(page, digest)
        return work

    def release(self, sequence: Sequence) -> None:
        """The one place where a request gives up what it holds, whatever ended or preempted it."""
        self.waiting.pop(sequence, None)
        sequence.incoming = None
        if sequence.slot is not None:
            del self.running[sequence]
            self.free_slots.append(sequence.slot)
            self.pool.release(sequence.pages)
            sequence.slot, sequence.pages, sequence.computed, sequence.stamped = None, [], 0, 0

    def _has_budget(self, work: Work) -> bool:
        return len(work.tokens) < self.limits.step_tokens

    def _missing_pages(self, sequence: Sequence) -> int:
        return self.limits.pages_for(sequence.target) - len(sequence.pages)

    def _awaits_another(self, sequence: Sequence) -> bool:
        """Whether the next page that it lacks is already on its way from another pool."""
        if (
            self.limits.role == "decode"
            and self._reuses_prefixes
            and not (sequence.awaited and sequence.awaited.incoming)
        ):
            place = self.count_cached(sequence)
            wanted = sequence.digests[place : min(place + 1, sequence.reusable // self.limits.page_size)]
            others = (other for other in self.running if other.incoming and place < other.incoming.end)
            sequence.awaited = next((other for other in others if [other.digests[place]] == wanted), None)
        return bool(sequence.awaited)

    def _hits_if_admissible(self, sequence: Sequence, work: Work) -> list[Page] | None:
        if not self.free_slots or sequence.in_flight:  # a preempted request's last token went to the slot that it lost
            return None
        # A spare page for each running request keeps a newcomer from being preempted straight away.
        wanted = self._missing_pages(sequence) + len(self.running)
        if wanted - self.count_cached(sequence) > self.pool.available:
            return None
        digests = sequence.digests[: sequence.reusable // self.limits.page_size]
        hits = self.pool.find(digests)
        if len(hits) < len(digests) and digests[len(hits)] in work.filled:
            return None  # in one more step it can share that page too
        return hits if wanted - len(hits) + self.pool.count_idle(hits) <= self.pool.available else None

    def _admit(self, sequence: Sequence, hits: list[Page], work: Work, now: float) -> None:
        del self.waiting[sequence]
        self.running[sequence] = None
        slot = sequence.slot = self.free_slots.pop()
        sequence.nonce, sequence.stamped = self._nonces.getrandbits(32), len(hits)
        sequence.computed = len(hits) * self.limits.page_size
        if sequence.admitted is None:
            sequence.admitted, sequence.cached_tokens = now, sequence.computed
            whole_pages = sequence.reusable // self.limits.page_size
            if (whole_pages - len(hits)) * self.limits.page_size >= self._fewest_fetched:
                sequence.incoming = Transfer(len(hits), whole_pages)
                self.fetching.append(sequence)
        columns = settings_columns(sequence.request, sequence.nonce)
        work.writes.update({(slot, column): value for column, value in columns.items()})
        if sequence.request.is_penalised:
            prompt = sequence.request.prompt
            history = 2 * np.bincount(np.array(sequence.tokens[len(prompt) :], int), minlength=self.limits.vocab)
            history[prompt] += 1  # once, however often a token occurs
            work.histories.append(np.concatenate([[slot], history]))
        for page, digest in zip(hits, sequence.digests, strict=False):
            self.pool.share(page)
            work.append_page(sequence, page, stamp_of(digest))
        self.admitted_pages += self._missing_pages(sequence)
        self._grow(sequence, work)

    def _grow(self, sequence: Sequence, work: Work) -> None:
        """Gives a sequence the pages that it lacks, unless it is itself preempted to find them."""
        missing = self._missing_pages(sequence)
        while missing > self.pool.available and sequence.slot is not None:
            newest = next(reversed(self.running))
            self.release(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
            work.preemptions += 1
        for _ in range(0 if sequence.slot is None else missing):
            work.append_page(sequence, self.pool.allocate())

    def _advance(self, sequence: Sequence, work: Work) -> None:
        assert sequence.slot is not None
        first_row, start = len(work.tokens), sequence.computed
        end = sequence.computed = min(sequence.target, start + self.limits.step_tokens - first_row)
        work.tokens += sequence.tokens[start:end] or [LAST_SAMPLED]
        if sequence.request.score_prompt:
            unscored = range(sequence.scored, min(end, len(sequence.request.prompt) - 1))
            work.scored += [(first_row + at - start, sequence.tokens[at + 1], sequence) for at in unscored]
            sequence.scored += len(unscored)
        if end == sequence.target and not sequence.outgoing:
            work.sampled[len(work.slots)] = sequence
            sequence.in_flight += 1
        work.sequences.append(sequence)
        work.query_starts.append(len(work.tokens))
        work.context_lengths.append(end)
        work.slots.append(sequence.slot)
        # A page that a token in flight fills is stamped a step late, once the host knows that token.
        while sequence.stamped < min(end, len(sequence.tokens)) // self.limits.page_size:
            work.stamps.append(self._stamp_next(sequence, work))

    def _import(self, sequence: Sequence, transfer: Transfer, work: Work) -> None:
        assert sequence.slot is not None
        while count := transfer.landed.pop(transfer.next, 0):
            stamps = [self._stamp_next(sequence, work)[2] for _ in range(count)]
            work.imports.append(Block(transfer, sequence.rank, sequence.slot, transfer.next, count, stamps))
            transfer.plan(count)
        sequence.computed = transfer.next * self.limits.page_size
        sequence.incoming = None if transfer.next == transfer.end else transfer

    def _export(self, sequence: Sequence, transfer: Transfer, work: Work) -> None:
        assert sequence.slot is not None
        while transfer.credit and len(work.exports) < self.limits.blocks_per_step:
            count = min(transfer.block_pages, transfer.end - transfer.next)
            if not 0 < count <= sequence.stamped - transfer.next:
                break
            work.exports.append(Block(transfer, sequence.rank, sequence.slot, transfer.next, count, []))
            transfer.plan(count)
            transfer.credit -= 1

    def _stamp_next(self, sequence: Sequence, work: Work) -> tuple[int, int, int]:
        assert sequence.slot is not None
        extend_digests(sequence.digests, sequence.request.scope, sequence.tokens, self.limits.page_size)
        place, digest = sequence.stamped, sequence.digests[sequence.stamped]
        if self._reuses_prefixes:
            work.filled[digest] = sequence.pages[place]
        sequence.stamped += 1
        return sequence.slot, place, stamp_of(digest)
