"""Scheduling within one data-parallel rank: who runs, for how many tokens, in which slot and pages."""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from .pages import PageAllocator
from .plan import LAST_SAMPLED, PAGES_COLUMN, Limits, settings_columns
from .sequence import Sequence


@dataclass
class Work:
    """One rank's share of a step."""

    tokens: list[int] = field(default_factory=list)
    query_starts: list[int] = field(default_factory=lambda: [0])
    context_lengths: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    writes: dict[tuple[int, int], int] = field(default_factory=dict)  # (slot, column) to value
    histories: list[np.ndarray] = field(default_factory=list)
    sampled: dict[int, Sequence] = field(default_factory=dict)  # by place in the batch
    scored: list[tuple[int, int, Sequence]] = field(default_factory=list)  # a row, the next token, their owner
    preemptions: int = 0


class Rank:
    """First come, first served. When pages run out, the newest request gives way and is later recomputed."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.allocator = PageAllocator(limits.pages)
        self.free_slots = list(reversed(range(limits.slots)))
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first

    def schedule(self, now: float) -> Work:
        work = Work()
        for sequence in list(self.running):
            if sequence in self.running and sequence.needs_more and self._has_budget(work):
                self._grow(sequence, work)
                if sequence in self.running:
                    self._advance(sequence, work)
        while self.waiting and not work.preemptions and self._has_budget(work):
            sequence = next(iter(self.waiting))
            if not self._can_admit(sequence):
                break
            self._admit(sequence, work, now)
            self._advance(sequence, work)
        return work

    def release(self, sequence: Sequence) -> None:
        """The one place where a request gives up what it holds, whatever ended or preempted it."""
        self.waiting.pop(sequence, None)
        if sequence.slot is not None:
            del self.running[sequence]
            self.free_slots.append(sequence.slot)
            self.allocator.free(sequence.pages)
            sequence.slot, sequence.pages, sequence.computed = None, [], 0

    def _has_budget(self, work: Work) -> bool:
        return len(work.tokens) < self.limits.step_tokens

    def _missing_pages(self, sequence: Sequence) -> int:
        return self.limits.pages_for(sequence.target) - len(sequence.pages)

    def _can_admit(self, sequence: Sequence) -> bool:
        # A spare page for each running request keeps a newcomer from being preempted straight away. A preempted
        # request waits for its last token, which went to the slot that it lost.
        has_room = self._missing_pages(sequence) + len(self.running) <= self.allocator.available
        return has_room and bool(self.free_slots) and not sequence.in_flight

    def _admit(self, sequence: Sequence, work: Work, now: float) -> None:
        del self.waiting[sequence]
        self.running[sequence] = None
        slot = sequence.slot = self.free_slots.pop()
        if sequence.admitted is None:
            sequence.admitted = now
        work.writes.update({(slot, column): value for column, value in settings_columns(sequence.request).items()})
        if sequence.request.is_penalised:
            prompt = sequence.request.prompt
            history = 2 * np.bincount(np.array(sequence.tokens[len(prompt) :], int), minlength=self.limits.vocab)
            history[prompt] += 1  # once, however often a token occurs
            work.histories.append(np.concatenate([[slot], history]))
        self._grow(sequence, work)

    def _grow(self, sequence: Sequence, work: Work) -> None:
        """Gives a sequence the pages that it lacks, unless it is itself preempted to find them."""
        missing = self._missing_pages(sequence)
        while missing > self.allocator.available and sequence.slot is not None:
            newest = next(reversed(self.running))
            self.release(newest)
            self.waiting[newest] = None
            self.waiting.move_to_end(newest, last=False)
            work.preemptions += 1
        if missing and sequence.slot is not None:
            for page in self.allocator.allocate(missing):
                work.writes[sequence.slot, PAGES_COLUMN + len(sequence.pages)] = page
                sequence.pages.append(page)

    def _advance(self, sequence: Sequence, work: Work) -> None:
        assert sequence.slot is not None
        first_row, start = len(work.tokens), sequence.computed
        end = sequence.computed = min(sequence.target, start + self.limits.step_tokens - first_row)
        work.tokens += sequence.tokens[start:end] or [LAST_SAMPLED]
        if sequence.request.score_prompt:
            unscored = range(sequence.scored, min(end, len(sequence.request.prompt) - 1))
            work.scored += [(first_row + at - start, sequence.tokens[at + 1], sequence) for at in unscored]
            sequence.scored += len(unscored)
        if end == sequence.target:
            work.sampled[len(work.slots)] = sequence
            sequence.in_flight += 1
        work.query_starts.append(len(work.tokens))
        work.context_lengths.append(end)
        work.slots.append(sequence.slot)
