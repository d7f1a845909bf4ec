"""How many drafts each request may verify: as many as give the step the most tokens in a second.

A request's acceptance is its own, and a step's cost is measured once, at warm-up. So no clock and no earlier request
changes the steps of a request that is alone, and its rounding repeats.
"""

import bisect
import itertools
from collections import Counter

import numpy as np

from ..plan import Limits
from ..sequence import Sequence

# Requests are taken in grades, which costs the host less than ranking every draft. Below the first, none pays.
CHANCES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.78, 0.84, 0.88, 0.92, 0.95, 0.98)
MEMORY = 0.9  # the weight that a request's earlier steps keep
GOOD_HEAD = 0.8  # the share of its drafts that are kept
LEAST_GAIN = 1.1  # for the errors of both estimates


def record(sequence: Sequence, accepted: int, was_rejected: bool) -> None:
    """Counts are kept apart by the number of drafts on offer, which says how sure the drafter was."""
    hits, misses = sequence.acceptance.get(sequence.offered, (0, 0))
    sequence.acceptance[sequence.offered] = MEMORY * hits + accepted, MEMORY * misses + was_rejected


class DraftPolicy:
    def __init__(self, step_seconds: np.ndarray, limits: Limits) -> None:
        """`step_seconds` has the time of a step for every number of tokens from 0 on."""
        self._seconds: list[float] = step_seconds.tolist()
        self._head, self._rows = limits.head_drafts, min(limits.sampled_rows, limits.step_tokens)
        # Each draft's chance to be kept, best first. A match, unlike a head, must also outlast the running step.
        drafts = itertools.product(enumerate(CHANCES, 1), range(1, limits.drafts + 1))
        fresh = limits.drafts if limits.stages > 1 else self._head  # in a pipeline, no step of its request is running
        chances = ((chance ** (depth + (depth > fresh)), grade, depth) for (grade, chance), depth in drafts)
        self._ranked = sorted(chances, reverse=True)

    def may_pay(self, streams: int) -> bool:
        """Whether a good head's drafts could, for so many. If not, making them would be wasted."""
        best = 0.0
        for depth in range(1, self._head + 1):
            drafts = min(depth * streams, self._rows - streams)
            best = max(best, (streams + GOOD_HEAD * drafts) / self._seconds[streams + drafts])
        return best > LEAST_GAIN * streams / self._seconds[streams]

    def ever_pays(self, most_streams: int) -> bool:
        return any(map(self.may_pay, range(1, min(most_streams, self._rows) + 1)))

    def share_out(self, sequences: list[Sequence], size: int, room: int) -> list[int]:
        """Each one's drafts, in a step that has `size` tokens without them and room for so many more."""
        grades = [*map(self._grade, sequences)]
        members, seconds, most = Counter(grades), self._seconds, size + room
        best, chosen, depths, tokens = LEAST_GAIN * size / seconds[size], {}, {}, float(size)
        for survival, grade, depth in self._ranked:
            if grade in members and size + (count := members[grade]) <= most:
                size, tokens, depths[grade] = size + count, tokens + count * survival, depth
                if tokens / seconds[size] > best:
                    best, chosen = tokens / seconds[size], depths.copy()
        counts = [chosen.get(grade, 0) for grade in grades]
        if self._head:  # which never has more
            return [
                min(count, each.offered) if each.offered == self._head else count
                for count, each in zip(counts, sequences, strict=True)
            ]
        return counts

    def _grade(self, sequence: Sequence) -> int:
        """Of the chance that a draft is right if those before it were. Without counts, a match of 4 has an even one."""
        hits, misses = sequence.acceptance.get(sequence.offered, (0, 0))
        hits += max(sequence.offered / 2, 3 * bool(self._head))
        return bisect.bisect(CHANCES, hits / (hits + misses + 2))
