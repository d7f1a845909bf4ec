"""One rank's share of a step, as the scheduler collects it."""

from dataclasses import dataclass, field

import numpy as np

from .pages import Page
from .plan import LAST_SAMPLED, PAGES_COLUMN, TAG_COLUMN, Limits, settings_columns
from .prefix import extend_digests, stamp_of
from .sequence import Sequence, Transfer


@dataclass(frozen=True)
class Block:
    transfer: Transfer
    rank: int
    slot: int
    first: int
    count: int
    stamps: list[int]


@dataclass
class Work:
    limits: Limits
    sequences: list[Sequence] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    query_starts: list[int] = field(default_factory=lambda: [0])
    context_lengths: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    writes: dict[tuple[int, int], int] = field(default_factory=dict)  # (slot, column) to value
    stamps: list[tuple[int, int, int]] = field(default_factory=list)  # a slot, a place in its table, the stamp
    histories: list[np.ndarray] = field(default_factory=list)
    sampled: dict[int, Sequence] = field(default_factory=dict)  # by place in the batch
    masks: dict[int, bytes] = field(default_factory=dict)  # by place among those
    scored: list[tuple[int, int, Sequence]] = field(default_factory=list)  # a row, the next token, their owner
    filled: dict[bytes, Page] = field(default_factory=dict)  # for the cache, once the step is complete
    imports: list[Block] = field(default_factory=list)
    exports: list[Block] = field(default_factory=list)
    preemptions: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.tokens or self.writes or self.imports or self.exports)

    def fill_slot(self, sequence: Sequence, hits: list[Page]) -> None:
        slot, request = sequence.slot, sequence.request
        assert slot is not None
        self.writes |= {(slot, column): value for column, value in settings_columns(request, sequence.nonce).items()}
        if request.is_penalised:
            history = 2 * np.bincount(
                np.array(sequence.tokens[len(request.prompt) :], int), minlength=self.limits.vocab
            )
            history[request.prompt] += 1  # once, however often a token occurs
            self.histories.append(np.concatenate([[slot], history]))
        for page, digest in zip(hits, sequence.digests, strict=False):
            self.append_page(sequence, page, stamp_of(digest))

    def append_page(self, sequence: Sequence, page: Page, stamp: int | None = None) -> None:
        """A page without a stamp is new, and gets its tag. See tags.py for what is expected."""
        assert sequence.slot is not None
        place = len(sequence.pages)
        self.writes[sequence.slot, PAGES_COLUMN + 2 * place] = page.number
        self.writes[sequence.slot, PAGES_COLUMN + 2 * place + 1] = page.tag + (stamp or 0) + sequence.nonce + place
        if stamp is None:
            self.writes[page.number, TAG_COLUMN] = page.tag
        sequence.pages.append(page)

    def advance(self, sequence: Sequence, most_tokens: int) -> None:
        assert sequence.slot is not None
        first_row, start = len(self.tokens), sequence.computed
        end = sequence.computed = min(sequence.target, start + most_tokens - first_row)
        self.tokens += sequence.tokens[start:end] or [LAST_SAMPLED]
        if sequence.request.score_prompt:
            unscored = range(sequence.scored, min(end, len(sequence.request.prompt) - 1))
            self.scored += [(first_row + at - start, sequence.tokens[at + 1], sequence) for at in unscored]
            sequence.scored += len(unscored)
        if end == sequence.target and not sequence.outgoing:
            self.sampled[len(self.slots)] = sequence
            sequence.in_flight += 1
            if sequence.mask:
                self.masks[len(self.sampled) - 1], sequence.mask = sequence.mask, None
        self.sequences.append(sequence)
        self.query_starts.append(len(self.tokens))
        self.context_lengths.append(end)
        self.slots.append(sequence.slot)
        # A page that a token in flight fills is stamped a step late, once the host knows that token.
        while sequence.stamped < min(end, len(sequence.tokens)) // self.limits.page_size:
            self.stamps.append((sequence.slot, sequence.stamped, self._next_stamp(sequence)))

    def import_landed(self, sequence: Sequence, transfer: Transfer) -> None:
        while count := transfer.landed.pop(transfer.next, 0):
            self.imports.append(_take(sequence, transfer, count, [self._next_stamp(sequence) for _ in range(count)]))
        sequence.computed = transfer.next * self.limits.page_size
        sequence.incoming = None if transfer.next == transfer.end else transfer

    def export_computed(self, sequence: Sequence, transfer: Transfer) -> None:
        while transfer.credit and len(self.exports) < self.limits.blocks_per_step:
            count = min(transfer.block_pages, transfer.end - transfer.next)
            if not 0 < count <= sequence.stamped - transfer.next:
                break
            self.exports.append(_take(sequence, transfer, count, []))
            transfer.credit -= 1

    def _next_stamp(self, sequence: Sequence) -> int:
        extend_digests(sequence.digests, sequence.request.scope, sequence.tokens, self.limits.page_size)
        digest = sequence.digests[sequence.stamped]
        self.filled[digest] = sequence.pages[sequence.stamped]
        sequence.stamped += 1
        return stamp_of(digest)


def _take(sequence: Sequence, transfer: Transfer, count: int, stamps: list[int]) -> Block:
    assert sequence.slot is not None
    block = Block(transfer, sequence.rank, sequence.slot, transfer.next, count, stamps)
    transfer.planned.append((transfer.next, count))
    transfer.next += count
    return block
