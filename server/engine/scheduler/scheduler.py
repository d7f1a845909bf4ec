"""Requests in, step plans out; step results in, outputs out."""

import dataclasses
import itertools
import math
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from ..kv_cache.connector import KVConnector
from ..kv_cache.prefix import joined_digests, split_digests
from ..messages import Logprobs, Output, Prefilled, RankStats, Request, Stats, StepTime
from ..plan import Limits, StepPlan, StepResult
from ..sequence import Sequence
from . import masks
from .batch import BatchBuilder
from .drafts import DraftPolicy
from .images import ImageEncoder
from .masks import MaskQuery
from .outputs import OutputReader
from .pacing import Kind, Pacer
from .packing import pack
from .placement import Placement
from .rank import RankScheduler


@dataclasses.dataclass(frozen=True)
class _Step:
    batches: list[BatchBuilder]
    rows: int
    kind: Kind
    queued_tokens: int  # on the rank that has the most
    planned: float


class Scheduler:
    """Plans may run ahead of results, by any number. Each plan is committed once, in the order made."""

    def __init__(
        self,
        limits: Limits,
        queue_seconds: float,
        clock: Callable[[], float] = time.monotonic,
        *,
        reuse_prefixes: bool = True,
        step_seconds: np.ndarray | None = None,
        policy: DraftPolicy | None = None,  # for an experiment, in place of the one that `step_seconds` give
    ) -> None:
        """`queue_seconds` is the longest that a request waits for its first step. Drafts need `step_seconds`."""
        self.limits, self.queue_seconds, self.clock = limits, queue_seconds, clock
        self.sequences: dict[int, Sequence] = {}
        self.totals, self.connector = Stats(accepted_runs=[0] * (1 + limits.drafts)), KVConnector()
        self.totals.ranks = [RankStats() for _ in range(limits.ranks)]
        self.step_times, self.prefilled = deque[StepTime](maxlen=1024), deque[Prefilled]()  # for a server to take
        self._encoder = limits.images and ImageEncoder(limits.images, limits.step_tokens, self.totals)
        self._seeing: dict[int, Sequence] = {}  # those that have images
        self.ranks = [RankScheduler(limits, reuse_prefixes, self._encoder) for _ in range(limits.ranks)]
        self.mask_queries: list[MaskQuery] = []  # for the loop to send and clear
        self._placement, self._numbers = Placement(self.ranks), itertools.count()
        self._policy = DraftPolicy(step_seconds, limits) if limits.drafts and step_seconds is not None else None
        self._policy = policy or self._policy
        self._reader = OutputReader(self.totals, self.mask_queries, self.count_prompt, limits.stages > 1)
        self._uncommitted: deque[_Step] = deque()
        self._pacer, self._committed = Pacer(limits.step_tokens), -math.inf

    def connect(self, connector: KVConnector) -> None:
        self.connector = connector
        for rank in self.ranks:
            rank.cache.connector = connector

    def submit(self, *requests: Request) -> list[int]:
        """Gives each one's rank."""
        limits = self.limits
        ranks, split = [], dict[bytes, list[bytes]]()  # so that the choices of a prompt share its digests
        for request in requests:
            joined = request.digests or joined_digests(
                request.scope, request.prompt, limits.page_size, limits.lookahead, request.images
            )
            digests = split[joined] = split.get(joined) or split_digests(joined)
            sequence = self.sequences[request.id] = Sequence(request, next(self._numbers), self.clock(), digests.copy())
            sequence.rank = self._placement.choose(sequence)
            self.ranks[sequence.rank].enqueue(sequence)
            ranks.append(sequence.rank)
            if request.images:
                self._seeing[request.id] = sequence
            if request.grammar:
                self.mask_queries.append(MaskQuery(request.id, request.grammar, [*request.output], []))
        return ranks

    def end(self, id: int) -> None:
        """Forgets a request, if it is still here. Steps already sent compute it in vain."""
        if sequence := self.sequences.pop(id, None):
            sequence.has_ended = True
            self._seeing.pop(id, None)
            self.ranks[sequence.rank].release(sequence)
            if sequence.request.grammar:
                self.mask_queries.append(MaskQuery(id, sequence.request.grammar, [], None))

    def expire(self) -> list[Output]:
        deadline, expired = self.clock() - self.queue_seconds, []
        for rank in self.ranks:
            for sequence in rank.live.waiting:
                if sequence.admitted is None:
                    if sequence.arrived > deadline:
                        break
                    expired.append(Output(sequence.request.id, finish="timeout"))
        return self._end_finished(expired)

    @property
    def may_run_ahead(self) -> bool:
        """Not between live requests, or the next of them would wait for two steps of queued work."""
        return not any(step.kind == "gap" and step.queued_tokens for step in self._uncommitted)

    def plan(self) -> StepPlan | None:
        now, batches = self.clock(), [BatchBuilder(self.limits) for _ in self.ranks]
        pairs = list(zip(self.ranks, batches, strict=True))
        self.connector.begin_step()
        encoding = self._encode(self.limits.step_tokens, is_queued=False)
        for rank, batch in pairs:
            rank.schedule(rank.live, batch, self.limits.step_tokens - encoding, now)
        live = [batch.size for batch in batches]
        is_prefilling = encoding > 0 or any(batch.size > sum(batch.rows) for batch in batches)
        is_streaming = (
            is_prefilling or any(live) or any(each.is_late for rank in self.ranks for each in rank.live.running)
        )
        kind, allowed = self._allow_queued(is_streaming, is_prefilling, now)
        encoding = self._encode(allowed, is_queued=True, has_live=is_streaming)
        for rank, batch in pairs:
            rank.schedule(rank.queued, batch, allowed - encoding, now)
        queued = encoding + max(batch.size - tokens for batch, tokens in zip(batches, live, strict=True))
        is_timed = kind in ("alone", "trial") and any(rank.queued for rank in self.ranks)  # drafts would skew that
        for number, (rank, batch) in enumerate(pairs):
            if self._policy and not is_timed and kind != "gap":
                rank.add_drafts(batch, self._policy, for_queued=kind == "full")
            if self.limits.head_drafts and (drawing := len(batch.rows) - batch.rows.count(0)):
                batch.runs_head = not self._policy or self._policy.may_pay(drawing)
                rank.reserve_for_head(batch)
            if self.limits.stages > 1:
                batch.feed_back()
            batch.cache = rank.cache.take_updates()
            if batch.cache.filled:
                self.connector.note_filled(number, batch.cache.filled)
            if batch.cache.kept:
                self.connector.note_kept(number, batch.cache.kept)
            self.totals.preemptions += batch.preemptions
            self.totals.ranks[number].preemptions += batch.preemptions
        encodes = self._encoder.end_step() if self._encoder else ()
        if not encodes and all(batch.is_empty for batch in batches):
            return None
        plan = pack(batches, self.limits, encodes=encodes)
        self._uncommitted.append(_Step(batches, plan.rows, kind, queued, now))
        return plan

    def set_masks(self, id: int, given: bytes) -> None:
        if sequence := self.sequences.get(id):
            sequence.masks, sequence.is_late = given, False

    def count_awaited_masks(self) -> int:
        """The requests of the last plan that lack theirs."""
        return len(masks.awaited(self._uncommitted[-1].batches))

    def take_masks(self) -> np.ndarray:
        """For the last plan, once its requests are in no other that has not been committed."""
        step = self._uncommitted[-1]
        return masks.take_masks(step.batches, step.rows, self.limits)

    def commit(self, result: StepResult) -> list[Output]:
        outputs, step, now = [], self._uncommitted.popleft(), self.clock()
        seconds, tokens = now - max(step.planned, self._committed), sum(batch.size for batch in step.batches)
        self._pacer.record_step(step.kind, step.queued_tokens, seconds, now)
        if tokens:
            self.step_times.append(StepTime(seconds, tokens, tokens > sum(sum(batch.rows) for batch in step.batches)))
        self._committed = now
        for rank, batch in enumerate(step.batches):
            if result.tags_match is not None and 0 in result.tags_match[rank].tobytes():
                pairs = zip(batch.sequences, result.tags_match[rank], strict=False)
                outputs += self._abort_corrupt([sequence for sequence, matches in pairs if not matches])
            outputs += self._end_finished(self._reader.read(batch, result, rank))
        return outputs

    def take_scores(self) -> dict[int, Logprobs]:
        """The new ones of prompts that are not yet done. The first output then has only the rest."""
        taken, scored, self._reader.scored = {}, self._reader.scored, set()
        for sequence in scored:
            if not sequence.output and sequence.prompt_logprobs.are_finite:
                taken[sequence.request.id], sequence.prompt_logprobs = sequence.prompt_logprobs, Logprobs()
        return taken

    def stats(self) -> Stats:
        stats = Stats(**vars(self.totals))
        stats.busy, stats.live_busy = self._pacer.busy(self.clock())
        stats.accepted_runs = stats.accepted_runs.copy()
        for rank, own in zip(self.ranks, stats.ranks, strict=True):
            own.running, own.waiting = len(rank.live.running), len(rank.live.waiting)
            own.used_pages = self.limits.pages - rank.cache.pool.available
            stats.running += own.running
            stats.waiting += own.waiting
            stats.queued_running += len(rank.queued.running)
            stats.used_pages += own.used_pages
        return stats

    def reset_cache(self, with_disk: bool) -> list[str]:
        """No later request starts from what is cached now. Running ones keep their pages. Gives the tiers it left."""
        kept = self.connector.reset(with_disk)
        for rank in self.ranks:
            rank.reset_cache()
        if self._encoder:
            self._encoder.forget()
        return kept

    def count_prompt(self, sequence: Sequence) -> None:
        if not sequence.request.is_queued:
            self._pacer.record_first_token(self.clock() - sequence.arrived)
        for totals in self.totals, self.totals.ranks[sequence.rank]:
            totals.prompt_tokens += len(sequence.request.prompt) + len(sequence.request.output)
            totals.cached_tokens += sequence.cached_tokens

    def _allow_queued(self, is_streaming: bool, is_prefilling: bool, now: float) -> tuple[Kind, int]:
        """While live requests are on their way through a pipeline, a step without them would only hold them up."""
        streams = (each.is_decoding for rank in self.ranks for each in rank.live.running)
        if self.limits.stages > 1 and not is_streaming and any(streams):
            return "shared", 0
        return self._pacer.allow(any(rank.live for rank in self.ranks), is_streaming, is_prefilling, now)

    def _encode(self, tokens: int, *, is_queued: bool, has_live: bool = False) -> int:
        """The tower's part of a lane's tokens: what streams leave, or half of that beside prompts that can go on."""
        if not (self._encoder and self._seeing):
            return 0
        own = (each for each in self._seeing.values() if each.request.is_queued == is_queued and each.slot is not None)
        if not (prompts := [each for each in own if not (each.is_decoding or each.incoming)]):
            return 0
        streams, is_shared = 0, False
        for rank in self.ranks:
            lane = rank.lane_of(prompts[0])
            others = [each for each in lane.running if not each.is_decoding]
            streams = max(streams, len(lane.running) - len(others))
            is_shared = is_shared or bool(lane.waiting) or any(map(rank.count_ready, others))
        share = -(-max(tokens - streams, 0) // (1 + is_shared))
        return self._encoder.schedule(prompts, share, may_wait=has_live or streams > 0)

    def _end_finished(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            if output.finish:
                self.end(output.id)
        return outputs

    def _abort_corrupt(self, sequences: list[Sequence]) -> list[Output]:
        """Even one that has ended has entries to remove: steps that were sent before the host knew made them."""
        for sequence in sequences:
            self.ranks[sequence.rank].cache.forget(sequence.digests)
        outputs = [Output(sequence.request.id, finish="corrupt") for sequence in sequences if not sequence.has_ended]
        self.totals.tag_mismatches += len(outputs)
        return self._end_finished(outputs)
