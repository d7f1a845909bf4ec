"""Which replica a request goes to."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # a process that reads one body should not wait for aiohttp to load
    from .replica import Replica

# A replica is overloaded once its load passes the others' mean, times the ratio, plus the slack.
RATIO = 1.25
SESSION_SLACK = 16  # moving a session costs the prefill of its whole history
PROMPT_SLACK = 4  # many unrelated requests may begin alike
TAG_BYTES = 2  # enough to spread conversations, and too few to tell anything of a prompt


@dataclass(frozen=True)
class Affinity:
    """Requests with equal digests are likely to share cached pages."""

    digest: bytes
    slack: int

    @classmethod
    def of(cls, key: bytes, slack: int) -> Affinity:
        return cls(hashlib.blake2b(key, digest_size=16).digest(), slack)

    @property
    def tag(self) -> str:
        """What a response's id begins with, so that a turn that has only that id gets the same affinity."""
        return self.digest.hex() if len(self.digest) == TAG_BYTES else ""

    def shortened(self) -> Affinity:
        return Affinity(self.digest[:TAG_BYTES], self.slack)

    def weight(self, replica: Replica) -> bytes:
        """Rendezvous hashing: it depends on no other replica, so one that comes or goes moves only its own share."""
        return hashlib.blake2b(self.digest + replica.address.encode(), digest_size=8).digest()


def choose(replicas: Sequence[Replica], affinity: Affinity | None) -> Replica | None:
    if affinity is None or len(replicas) < 2:
        return min(replicas, key=lambda replica: replica.load, default=None)
    total, slack = sum(replica.load for replica in replicas), affinity.slack

    def has_room(replica: Replica) -> bool:  # true of the least loaded, at any rate
        return replica.load <= RATIO * (total - replica.load) / (len(replicas) - 1) + slack

    return max(filter(has_room, replicas), key=affinity.weight)
