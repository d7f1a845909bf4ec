"""Scheduling within one data-parallel rank: who runs, and for how many tokens."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from ..kv_cache.manager import KVCacheManager
from ..kv_cache.pages import Page
from ..plan import Limits
from ..sequence import Sequence
from .batch import BatchBuilder
from .drafts import DraftPolicy
from .images import ImageEncoder
from .sessions import SessionHolds

SHORT_TOKENS = 1024  # new ones, as in most of an agent's turns
NEIGHBOURS = 8  # the latest of the waiting requests, with which a new one is compared for a shared prefix
ADMITTED_TOKENS = 2**19  # after which a step admits no more: even cached ones cost the host a millisecond a 100,000


@dataclass
class Lane:
    # Each with about the tokens that it lacks. The preempted come first, then the rest by age.
    waiting: OrderedDict[Sequence, int] = field(default_factory=OrderedDict)
    running: dict[Sequence, None] = field(default_factory=dict)  # in the order of admission

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)


class RankScheduler:
    """Live requests before queued ones. Within a lane: streams, then prompts, and drafts last.

    When pages run out, the last in that order gives way, and later resumes from what the cache has kept.
    """

    def __init__(self, limits: Limits, reuses_prefixes: bool, encoder: ImageEncoder | None = None) -> None:
        self._encoder = encoder
        self.limits, self.cache = limits, KVCacheManager(limits, reuses_prefixes)
        self.live, self.queued = Lane(), Lane()
        self._holds = SessionHolds()
        self.admitted_pages = 0  # new ones, since start-up

    def lane_of(self, sequence: Sequence) -> Lane:
        return self.queued if sequence.request.is_queued else self.live

    def load_for(self, sequence: Sequence) -> int:
        """The requests that would not give way to it."""
        return len(self.live) + len(self.queued) * sequence.request.is_queued

    def has_room(self, sequence: Sequence, pages: int) -> bool:
        yielding = () if sequence.request.is_queued else self.queued.running
        available = self.cache.pool.available + sum(len(other.pages) for other in yielding)
        load = self.load_for(sequence)
        return load < self.limits.slots and pages + load < available

    def enqueue(self, sequence: Sequence) -> None:
        lane = self.lane_of(sequence)
        if self.cache.snapshots and self.cache.reuses_prefixes:
            prompts = [other for other in lane.running if not other.is_decoding]
            self.cache.snapshots.note_partings(
                sequence, [*prompts, *itertools.islice(reversed(lane.waiting), NEIGHBOURS)]
            )
        lane.waiting[sequence] = lacking = sequence.length - self.cache.count_reusable(sequence)
        sequence.is_short = lacking < SHORT_TOKENS

    def release(self, sequence: Sequence) -> None:
        """The one place where a request gives up what it holds, whatever ended or preempted it."""
        self.lane_of(sequence).waiting.pop(sequence, None)
        sequence.is_decoding = False
        if sequence.slot is not None:
            del self.lane_of(sequence).running[sequence]
            if sequence.has_ended:
                self._holds.note_ended(sequence)
            self.cache.free(sequence)

    def reset_cache(self) -> None:
        self.cache.forget_all()
        self._holds = SessionHolds()

    def schedule(self, lane: Lane, batch: BatchBuilder, tokens: int, now: float) -> None:
        """Adds up to so many tokens of a lane to the batch. The live lane's turn must come first."""
        self._holds.advance(now)
        if not lane:
            return
        most, running = min(batch.size + tokens, self.limits.step_tokens), len(lane.running)
        self._decode(lane, batch, most)
        may_admit = len(lane.running) == running and not (lane is self.queued and self.live.waiting)
        prompts = [sequence for sequence in lane.running if not sequence.is_decoding]
        for sequence in prompts:
            if sequence.incoming:
                self.cache.load(sequence, sequence.incoming)
        if batch.size < most and (prompts or lane.waiting):
            self._prefill(lane, prompts, batch, most - batch.size, may_admit, now)
        for sequence in lane.running if self.limits.role == "prefill" else ():
            if sequence.outgoing:
                self.cache.save(sequence, sequence.outgoing)

    def count_ready(self, sequence: Sequence) -> int:
        """The tokens that a running prompt could compute now."""
        if sequence.incoming:
            return 0
        return self._encoder.count_ready(sequence) if self._encoder else sequence.length - sequence.computed

    def add_drafts(self, batch: BatchBuilder, policy: DraftPolicy, *, for_queued: bool) -> None:
        """They take what room is left, and preempt nobody. The device verifies fewer if it has fewer."""
        room = min(self.limits.step_tokens - batch.size, self.limits.sampled_rows - sum(batch.rows))
        if room <= 0 or batch.scored:  # unused drafts would shift the rows to score
            return
        page_size = self.limits.page_size
        drafting = [
            (index, sequence)
            for index, sequence in enumerate(batch.sequences)
            if sequence.offered and sequence.request.is_queued == for_queued
        ]
        counts = policy.share_out([sequence for _, sequence in drafting], batch.size, room) if drafting else ()
        for (index, sequence), count in zip(drafting, counts, strict=True):
            length = sequence.length
            if count and length + sequence.steps_in_flight + count > sequence.longest:
                count = sequence.longest - length - sequence.steps_in_flight
            context = length + sequence.tokens_in_flight - 1 + count
            if count and (context <= len(sequence.pages) * page_size or self.cache.reserve(sequence, context)):
                batch.add_drafts(index, count)

    def reserve_for_head(self, batch: BatchBuilder) -> None:
        """A head's drafts have rows past the step's own. If no page is free for those, it makes fewer or none."""
        page_size, beyond = self.limits.page_size, self.limits.head_rows - 1
        for sequence, rows in zip(batch.sequences, batch.rows, strict=True):
            if (
                rows
                and (context := sequence.length + sequence.tokens_in_flight + beyond) > len(sequence.pages) * page_size
            ):
                self.cache.reserve(sequence, context)

    def _decode(self, lane: Lane, batch: BatchBuilder, most: int) -> None:
        cache, page_size = self.cache, self.limits.page_size
        due = list(lane.running)
        if (stages := self.limits.stages) > 1:  # streams go in as many groups, so that every stage has one
            most = min(most, batch.size + -(-sum(each.is_decoding for each in due) // stages))
            due = [each for each in due if not each.steps_in_flight and not (each.stages.mask and each.masks is None)]
        for sequence in due:
            length = sequence.length
            is_due = sequence.is_decoding and not sequence.is_late
            if not is_due or length + sequence.steps_in_flight >= sequence.longest or batch.size >= most:
                continue
            if cache.snapshots and batch.replayed_drafts + sequence.rows - 1 > self.limits.replayed_drafts:
                continue
            context = length + sequence.tokens_in_flight
            if context > len(sequence.pages) * page_size and not self._grow(sequence, context, batch):
                continue
            if length >= (sequence.stamped + 1) * page_size:
                cache.commit(sequence, length - sequence.stages.mask)  # a late mask has the last token computed again
            if cache.snapshots:
                cache.snapshots.add_decode(sequence)
                batch.replayed_drafts += sequence.rows - 1
            batch.add(sequence)

    def _prefill(
        self, lane: Lane, prompts: list[Sequence], batch: BatchBuilder, budget: int, may_admit: bool, now: float
    ) -> None:
        """The oldest prompt gets half, so none starves. Then come short turns by age, and then the nearest to done."""
        lacking = {each: each.length - each.computed for each in prompts if not each.incoming}
        if may_admit and (self.cache.free_slots or self.queued.running):
            lacking |= lane.waiting
        shares = dict[Sequence, int]()

        def give(sequence: Sequence, most: int) -> bool:
            nonlocal budget, may_admit
            if sequence.slot is None:
                if not may_admit or self._defers(sequence, lane):
                    return False
                supplied = (each for each in prompts if each.incoming or each.request.images)
                if self._should_wait(sequence, [*shares, *supplied]):
                    return False
                if not (may_admit := self._admit(sequence, batch, now)):  # nor may others take what it waits for
                    return False
                prompts.append(sequence)
            given = shares.get(sequence, 0)
            if count := min(most, self.count_ready(sequence) - given):
                shares[sequence], budget = given + count, budget - count
            return count > 0

        by_age = sorted(lacking, key=lambda each: each.number)
        oldest = next((each for each in by_age if give(each, -(-budget // 2))), None)
        for sequence in sorted(by_age, key=lambda each: 0 if each.is_short and each is not oldest else lacking[each]):
            if not budget:
                break
            give(sequence, budget)
        for sequence, count in shares.items():
            batch.add_chunk(sequence, self.cache.snapshots.cut(sequence, count) if self.cache.snapshots else count)
            self.cache.add_chunk(sequence)
            if self._encoder:
                self._encoder.substitute(sequence, batch.tokens, len(batch.tokens) - batch.token_starts[-2])

    def _defers(self, sequence: Sequence, lane: Lane) -> bool:
        """To sessions that may come back; but never so that the device idles."""
        spare = self.cache.pool.available - self.limits.pages_for(lacking := lane.waiting[sequence])
        return bool(self.live.running) and self._holds.defers(sequence, lacking, spare)

    def _should_wait(self, sequence: Sequence, advancing: list[Sequence]) -> bool:
        """For its last token or its mask; or because another is getting the next page that it lacks."""
        if sequence.steps_in_flight or (sequence.stages.mask and sequence.masks is None):
            return True
        if not (advancing and self.cache.reuses_prefixes):
            return False
        place = self.cache.count_cached(sequence)
        if place == min(len(sequence.digests), sequence.reusable // self.limits.page_size):
            return False
        wanted = [sequence.digests[place]]
        is_coming = (other.stamped <= place and other.digests[place : place + 1] == wanted for other in advancing)
        return wanted[0] in self.cache.updates.filled or any(is_coming)

    def _admit(self, sequence: Sequence, batch: BatchBuilder, now: float) -> bool:
        if batch.admitted_tokens >= ADMITTED_TOKENS or (hits := self._find_room(sequence, batch)) is None:
            return False
        lane = self.lane_of(sequence)
        self._holds.note_admitted(sequence, lane.waiting.pop(sequence))
        lane.running[sequence], sequence.offered = None, 0
        self.cache.admit(sequence, hits)
        batch.fill_slot(sequence)
        self.admitted_pages += len(sequence.pages) - len(hits)
        sequence.admitted = now if sequence.admitted is None else sequence.admitted
        return True

    def _find_room(self, sequence: Sequence, batch: BatchBuilder) -> list[Page] | None:
        """Its cached pages, if it can start now. Queued requests are preempted to make it so."""
        may_preempt, cache, pool = not sequence.request.is_queued, self.cache, self.cache.pool
        # A spare page for each running request keeps a newcomer from being preempted straight away.
        spare = len(self.live.running) + len(self.queued.running) * (not may_preempt)
        wanted = self.limits.pages_for(sequence.length) + spare
        if not (may_preempt and self.queued.running) and wanted - cache.count_cached(sequence) > pool.available:
            return None
        hits = cache.match(sequence)
        while not cache.free_slots or not pool.has_room(range(len(hits), wanted), hits):
            if not (may_preempt and self.queued.running):
                return None
            self._preempt(batch)
        return hits if cache.connector.may_evict(sequence, len(hits), wanted) else None

    def _grow(self, sequence: Sequence, tokens: int, batch: BatchBuilder) -> bool:
        """False if the sequence is itself preempted in the search for pages."""
        while sequence.slot is not None and not self.cache.reserve(sequence, tokens):
            self._preempt(batch)
        return sequence.slot is not None

    def _preempt(self, batch: BatchBuilder) -> None:
        lane = self.queued if self.queued.running else self.live
        self.release(newest := next(reversed(lane.running)))
        self.enqueue(newest)
        lane.waiting.move_to_end(newest, last=False)
        batch.preemptions += 1
