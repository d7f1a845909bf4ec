"""Reads one rank's part of a step's result into its requests, and gives their outputs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from ..messages import Logprob, Logprobs, Output, Stats
from ..plan import DRAFTS, SCORED_ROWS, Ranked, StepResult
from ..sequence import Sequence
from . import drafts
from .batch import BatchBuilder
from .masks import MaskQuery


@dataclass
class OutputReader:
    totals: Stats
    queries: list[MaskQuery]
    count_prompt: Callable[[Sequence], None]
    is_pipeline: bool
    scored: set[Sequence] = field(default_factory=set)  # since their scores were last taken

    def read(self, batch: BatchBuilder, result: StepResult, rank: int) -> list[Output]:
        if batch.scored:
            _read_scores(batch, result.scored, rank)
            self.scored = {each for each in self.scored if not each.has_ended} | {each for _, _, each in batch.scored}
        if result.sampled is None:
            return []
        outputs, sampled, end, before = [], result.sampled[rank], 0, self.totals.generated_tokens
        tokens, counts, offers, first_drafts = sampled[:, : DRAFTS + 1].T.tolist()
        for sequence, rows in zip(batch.sequences, batch.rows, strict=True):
            if not rows:
                continue
            row, end = end, end + rows
            sequence.steps_in_flight -= 1
            sequence.tokens_in_flight -= rows
            if sequence.has_ended or sequence in batch.unmasked:
                continue
            if not (kept := tokens[row : row + counts[row]]) or not (
                sequence.output or sequence.prompt_logprobs.are_finite
            ):
                outputs.append(Output(sequence.request.id, finish="failed"))
                continue
            if sequence.offered:
                self._count_drafts(sequence, rows - 1, kept)
            sequence.offered, sequence.first_draft = offers[row], first_drafts[row]
            if self.is_pipeline:
                sequence.drafts = sampled[row, DRAFTS:].tolist()
            outputs += self._append(sequence, kept, result.ranked, row)
            if sequence.stages.mask and not outputs[-1].finish:
                reserved = offers[row] if self.is_pipeline else sequence.tokens_in_flight - 1  # by its next step
                verified = max(min(offers[row], reserved), 0)
                next_drafts = sampled[row, DRAFTS : DRAFTS + verified].tolist()
                self.queries.append(MaskQuery(sequence.request.id, sequence.request.grammar, kept, next_drafts))
        self.totals.ranks[rank].generated_tokens += self.totals.generated_tokens - before
        return outputs

    def _count_drafts(self, sequence: Sequence, reserved: int, kept: list[int]) -> None:
        """A first draft that was not verified still shows whether it was right."""
        accepted, verified = (
            len(kept) - 1,
            reserved and min(reserved, sequence.offered, sequence.longest - sequence.length - 1),
        )
        if verified:
            drafts.record(sequence, accepted, accepted < verified)
            self.totals.draft_tokens += verified
            self.totals.accepted_runs[accepted] += 1
        else:
            is_right = kept[0] == sequence.first_draft
            drafts.record(sequence, is_right, not is_right)

    def _append(self, sequence: Sequence, kept: list[int], ranked: Ranked | None, row: int) -> list[Output]:
        """The device has cut them at a stop token and at the length."""
        request, is_first = sequence.request, len(sequence.output) == len(sequence.request.output)
        sequence.output.extend(kept)
        sequence.length += len(kept)
        self.totals.generated_tokens += len(kept)
        if ranked and sequence.stages.logprobs:
            logprobs = (_logprob(sequence, token, ranked, at) for at, token in enumerate(kept, row))
            outputs = [Output(request.id, each.token, None, each) for each in logprobs]
        else:
            outputs = [Output(request.id, kept[-1], before=kept[:-1])]  # the first step keeps only one
        if kept[-1] in request.stop_tokens:
            outputs[-1] = outputs[-1]._replace(finish="stop")
        elif sequence.length == sequence.longest:
            outputs[-1] = outputs[-1]._replace(finish="length")
        if is_first:
            assert sequence.admitted is not None
            self.count_prompt(sequence)
            outputs[0] = outputs[0]._replace(
                prompt_logprobs=sequence.prompt_logprobs if request.score_prompt else None,
                queued_seconds=sequence.admitted - sequence.arrived,
                cached_tokens=sequence.cached_tokens,
            )
        return outputs


def _read_scores(batch: BatchBuilder, blocks: list[Ranked], rank: int) -> None:
    """By NumPy, as a step may score thousands of rows."""
    own, tokens, others = (
        np.concatenate([part[rank, :SCORED_ROWS] for part in parts]) for parts in zip(*blocks, strict=True)
    )
    end = 0
    for sequence, rows in itertools.groupby(batch.scored, itemgetter(2)):
        actual, top = [token for _, token, _ in rows], sequence.request.logprobs or 0
        start, end = end, end + len(actual)
        pairs = np.empty((len(actual), 1 + top), "i4,f4")
        pairs["f0"] = np.column_stack([actual, tokens[start:end, :top]])
        pairs["f1"] = np.column_stack([own[start:end], others[start:end, :top]])
        sequence.prompt_logprobs.extend(Logprobs(1 + top, bytearray(pairs.tobytes())))


def _logprob(sequence: Sequence, token: int, ranked: Ranked, row: int) -> Logprob:
    at, top = (sequence.rank, row), sequence.request.logprobs or 0
    tokens, logprobs = (array[at][:top].tolist() for array in ranked[1:])
    return Logprob(token, float(ranked.logprobs[at]), list(zip(tokens, logprobs, strict=True)))
