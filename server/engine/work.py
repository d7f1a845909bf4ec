"""One rank's share of a step, as the scheduler collects it."""

from dataclasses import dataclass, field

import numpy as np

from .pages import Page
from .plan import PAGES_COLUMN, TAG_COLUMN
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
    sequences: list[Sequence] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    query_starts: list[int] = field(default_factory=lambda: [0])
    context_lengths: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    writes: dict[tuple[int, int], int] = field(default_factory=dict)  # (slot, column) to value
    stamps: list[tuple[int, int, int]] = field(default_factory=list)  # a slot, a place in its table, the stamp
    histories: list[np.ndarray] = field(default_factory=list)
    sampled: dict[int, Sequence] = field(default_factory=dict)  # by place in the batch
    scored: list[tuple[int, int, Sequence]] = field(default_factory=list)  # a row, the next token, their owner
    filled: dict[bytes, Page] = field(default_factory=dict)  # for the cache, once the step is complete
    imports: list[Block] = field(default_factory=list)
    exports: list[Block] = field(default_factory=list)
    preemptions: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.tokens or self.writes or self.imports or self.exports)

    def append_page(self, sequence: Sequence, page: Page, stamp: int | None = None) -> None:
        """A page without a stamp is new, and gets its tag. See tags.py for what is expected."""
        assert sequence.slot is not None
        place = len(sequence.pages)
        self.writes[sequence.slot, PAGES_COLUMN + 2 * place] = page.number
        self.writes[sequence.slot, PAGES_COLUMN + 2 * place + 1] = page.tag + (stamp or 0) + sequence.nonce + place
        if stamp is None:
            self.writes[page.number, TAG_COLUMN] = page.tag
        sequence.pages.append(page)
