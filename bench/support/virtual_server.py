"""The real scheduler and cache under a trace, on a clock that moves by estimates. No token is computed."""

import heapq
import math
from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...server.engine.messages import MAX_DRAFTS, Request
from ...server.engine.plan import DRAFTS, KEPT, OFFERED, Limits, StepPlan, StepResult
from ...server.engine.scheduler.drafts import DraftPolicy
from ...server.engine.scheduler.scheduler import Scheduler
from ...server.engine.sequence import Sequence
from ...server.engine.tiers.connector import HOST, Tiers
from ...server.engine.tiers.index import Index
from ..load.trace import TraceRequest, find_followers

# Of a step, from its groups of sequences: how many, the new tokens of each, and their context.
StepSeconds = Callable[[list[tuple[int, int, float]]], float]


class Arrival(NamedTuple):
    request: TraceRequest
    salt: int

    def page_names(self, page_size: int) -> np.ndarray:
        return self.request.names_at(np.arange(page_size, self.request.input_tokens + 1, page_size), self.salt)


class _EqualShares(DraftPolicy):
    def __init__(self, most: int) -> None:
        self._most = most

    def share_out(self, sequences: list[Sequence], size: int, room: int) -> list[int]:
        return [min(self._most, room // len(sequences))] * len(sequences)


class VirtualServer:
    """One plan stands for up to 1 + `stride` steps of plain decoding, for as long as nothing arrives or ends.

    The scheduler takes the tokens of the later ones for accepted drafts, and the clock charges a whole step for each.
    Pages move to and from host memory within a step, but no more of them than the scheduler allows in one.
    """

    def __init__(
        self, limits: Limits, step_seconds: StepSeconds, host_pages: int = 0, stride: int = MAX_DRAFTS
    ) -> None:
        assert limits.ranks == 1
        self.now, self.arrivals = 0.0, list[Arrival]()
        self._limits, self._step_seconds = replace(limits, drafts=stride), step_seconds
        self.scheduler = Scheduler(self._limits, math.inf, lambda: self.now, policy=_EqualShares(stride))
        if host_pages:
            self.scheduler.connect(Tiers(self.scheduler, {HOST: Index(host_pages)}, page_bytes=1))

    def replay(self, trace: list[TraceRequest], copies: int) -> None:
        """The copies start together, and each has its own salt."""
        followers, scheduler = find_followers(trace), self.scheduler
        due = sorted((trace[place].pause, place, salt) for place in followers[None] for salt in range(copies))
        while due or scheduler.sequences:
            if not scheduler.sequences:
                self.now = max(self.now, due[0][0])
            while due and due[0][0] <= self.now:
                _, place, salt = heapq.heappop(due)
                self._submit(place * copies + salt, Arrival(trace[place], salt))
            plan = scheduler.plan()
            assert plan  # as nothing here keeps a request waiting from outside
            for output in scheduler.commit(self._run(plan, due[0][0] if due else math.inf)):
                place, salt = divmod(output.id, copies)
                for each in followers[place] if output.finish else ():
                    heapq.heappush(due, (self.now + trace[each].pause, each, salt))
            scheduler.connector.poll()

    def _submit(self, id: int, arrival: Arrival) -> None:
        self.arrivals.append(arrival)
        request, digests = arrival.request, arrival.page_names(self._limits.page_size).repeat(2).tobytes()
        prompt, scope = array("i", [0]) * request.input_tokens, str(id).encode()
        session = b"" if request.session is None else b"%d %d" % (request.session, arrival.salt)
        self.scheduler.submit(
            Request(
                id=id, prompt=prompt, max_tokens=request.output_tokens, scope=scope, session=session, digests=digests
            )
        )

    def _run(self, plan: StepPlan, next_arrival: float) -> StepResult:
        upload = self._limits.unpack(plan.upload[0], plan.bucket)
        tokens, rows = np.diff(upload.token_starts), np.diff(upload.row_starts)
        chunks = zip(tokens[tokens > 0].tolist(), upload.chunk_ends[tokens > 0].tolist(), strict=True)
        groups, decodes = [(1, count, end - count / 2) for count, end in chunks], (rows > 0) & (tokens == 0)
        running = self.scheduler.ranks[0].live.running
        steps = int(rows[decodes].min()) if 0 < decodes.sum() == len(running) else 1
        if streams := set(upload.slots[decodes].tolist()):
            lengths = [each.length for each in running if each.slot in streams]
            groups.append((len(lengths), 1, sum(lengths) / len(lengths)))
        seconds = self._step_seconds(groups)
        steps = max(1, math.ceil(min(steps, (next_arrival - self.now) / seconds)))
        self.now += steps * seconds
        sampled = np.zeros((1, plan.rows, DRAFTS + 1), int)
        sampled[..., KEPT], sampled[..., OFFERED] = steps, self._limits.drafts
        return StepResult(None, sampled, None, [])
