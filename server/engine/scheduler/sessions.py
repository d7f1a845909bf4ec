"""Keeps room in a full pool for sessions that have just had a reply, as agents come back within seconds.

Otherwise the next request in the queue takes their pages at once, and every turn of every session is computed anew.
"""

import math
from collections import OrderedDict

from ..sequence import Sequence

HOLD_SECONDS = 10.0  # about an agent's median pause. Also the longest that new prompts wait in a row for this


class SessionHolds:
    """It only counts: the pages that were freed last are the last to be evicted anyway."""

    def __init__(self) -> None:
        self._holds: OrderedDict[bytes, tuple[float, int]] = OrderedDict()  # by session: until when, and how many pages
        self._pages, self._now, self._deferring_since = 0, 0.0, math.inf

    def advance(self, now: float) -> None:
        self._now = now
        while self._holds and next(iter(self._holds.values()))[0] <= now:
            self._pages -= self._holds.popitem(last=False)[1][1]

    def note_ended(self, sequence: Sequence) -> None:
        if (session := sequence.request.session) and not sequence.request.is_queued:
            self._drop(session)
            self._holds[session] = self._now + HOLD_SECONDS, sequence.stamped
            self._pages += sequence.stamped

    def note_admitted(self, sequence: Sequence, lacking: int) -> None:
        self._drop(sequence.request.session)
        if _is_new(sequence, lacking):
            self._deferring_since = math.inf

    def defers(self, sequence: Sequence, lacking: int, spare_pages: int) -> bool:
        """Whether it should wait, and let others pass. The pool would have `spare_pages` left with it."""
        if not self._pages or spare_pages >= self._pages or not _is_new(sequence, lacking):
            return False
        self._deferring_since = min(self._deferring_since, self._now)
        return self._now < self._deferring_since + HOLD_SECONDS

    def _drop(self, session: bytes) -> None:
        self._pages -= self._holds.pop(session, (0, 0))[1]


def _is_new(sequence: Sequence, lacking: int) -> bool:
    return sequence.admitted is None and 2 * lacking > sequence.length
