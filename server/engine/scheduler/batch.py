"""One rank's share of a step, as the scheduler collects it."""

import struct
from array import array
from dataclasses import dataclass, field

import numpy as np

from ..kv_cache.manager import CacheUpdates
from ..plan import (
    BIASES_COLUMN,
    BROKEN_COLUMN,
    FLOAT_COLUMNS,
    FOLLOWING_COLUMN,
    LAST_COLUMN,
    LENGTH_COLUMN,
    OFFERED_COLUMN,
    TOKENS_COLUMN,
    Limits,
)
from ..sequence import Sequence, Stages


@dataclass
class BatchBuilder:
    limits: Limits
    size: int = 0  # in tokens, if every draft is verified
    sequences: list[Sequence] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # that each of them samples
    chunk_ends: list[int] = field(default_factory=list)
    token_starts: list[int] = field(default_factory=lambda: [0])
    tokens: array[int] = field(default_factory=lambda: array("i"))
    stages: set[Stages] = field(default_factory=set)  # of those that sample
    writes: list[int] = field(default_factory=list)  # of new requests' settings, as in CacheUpdates
    histories: list[np.ndarray] = field(default_factory=list)
    scored: list[tuple[int, int, Sequence]] = field(default_factory=list)  # a row, the next token, their owner
    cache: CacheUpdates = field(default_factory=CacheUpdates)
    unmasked: set[Sequence] = field(default_factory=set)  # whose masks came too late, so that they keep no token
    preemptions: int = 0
    replayed_drafts: int = 0
    runs_head: bool = False
    admitted_tokens: int = 0  # with what its histories cost, in the same measure

    @property
    def is_empty(self) -> bool:
        cache = self.cache
        return not (self.size or self.writes or cache.writes or cache.imports or cache.exports or cache.saves)

    def fill_slot(self, sequence: Sequence) -> None:
        slot, request = sequence.slot, sequence.request
        assert slot is not None
        self.writes += (number for column, value in _columns(sequence) for number in (slot, column, value))
        self.admitted_tokens += sequence.length + self.limits.vocab // 4 * request.is_penalised
        if request.is_penalised:
            history = 2 * np.bincount(np.array(sequence.output, int), minlength=self.limits.vocab)
            history[request.prompt] += 1  # once, however often a token occurs
            self.histories.append(np.concatenate([[slot], history]))

    def add_chunk(self, sequence: Sequence, count: int) -> None:
        start, end = sequence.computed, sequence.computed + count
        if sequence.request.score_prompt:
            prompt = sequence.request.prompt
            unscored = range(sequence.scored, min(end, len(prompt) - 1))
            self.scored += [(self.size + at - start, prompt[at + 1], sequence) for at in unscored]
            sequence.scored += len(unscored)
        self.tokens += sequence.tokens(start, end)
        if self.limits.lookahead and end < sequence.length:
            assert sequence.slot is not None
            self.writes += sequence.slot, FOLLOWING_COLUMN, *sequence.tokens(end, end + 1)
        sequence.computed, sequence.is_decoding = end, end == sequence.length and not sequence.outgoing
        self.add(sequence, count, end, int(sequence.is_decoding))

    def add_drafts(self, index: int, count: int) -> None:
        self.size += count
        self.rows[index] += count
        self.sequences[index].rows += count
        self.sequences[index].tokens_in_flight += count

    def feed_back(self) -> None:
        """For a pipeline: the progress of each request that decodes, which only the last stage has seen."""
        for sequence, slot, rows, end in zip(self.sequences, self.slots, self.rows, self.chunk_ends, strict=True):
            if not end:
                progress = sequence.length, sequence.offered, sequence.output[-1], *sequence.drafts[: rows - 1]
                self.writes += (each for column in enumerate(progress, LENGTH_COLUMN) for each in (slot, *column))

    def add(self, sequence: Sequence, size: int = 1, chunk_end: int = 0, rows: int = 1) -> None:
        """By default, to decode."""
        assert sequence.slot is not None
        self.size += size
        self.sequences.append(sequence)
        self.slots.append(sequence.slot)
        self.rows.append(rows)
        self.chunk_ends.append(chunk_end)
        self.token_starts.append(len(self.tokens))
        if rows:
            self.stages.add(sequence.stages)
            sequence.rows = 1
            sequence.steps_in_flight += 1
            sequence.tokens_in_flight += 1


def _columns(sequence: Sequence) -> list[tuple[int, int]]:
    """What a request sets in its new slot, unsigned."""

    def bits(floats: list[float]) -> list[int]:
        return np.array(floats, np.float32).view(np.uint32).tolist()

    request, length = sequence.request, sequence.length
    listed, seed = [*request.logit_bias, *request.stop_tokens], struct.unpack("<2I", struct.pack("<Q", request.seed))
    ints = request.top_k, *seed, len(request.prompt) + request.min_tokens, len(request.logit_bias), len(listed)
    (last,) = sequence.tokens(length - 1, length)
    return [
        *enumerate([*bits([getattr(request, name) for name in FLOAT_COLUMNS]), *ints, sequence.longest]),
        *{BROKEN_COLUMN: 0, LENGTH_COLUMN: length, OFFERED_COLUMN: 0, LAST_COLUMN: last}.items(),
        *enumerate(listed, TOKENS_COLUMN),
        *enumerate(bits(list(request.logit_bias.values())), BIASES_COLUMN),
    ]
