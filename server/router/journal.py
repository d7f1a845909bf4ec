"""The router's side of server/http/journal.py. It reads no entry, and only keeps them."""

import time
import uuid

from ..http.journal import CLOSE, ENDED, MAX_JOURNAL_BYTES, OPEN, RUNNING, Ticket


class NotedEvents:
    """Takes the notes out of a stream. Events are kept back until theirs arrives, so the two never disagree."""

    def __init__(self) -> None:
        self.rest, self.state = bytearray(), RUNNING
        self.entries = b""  # for the events that were given last
        self.summary = b""

    def add(self, chunk: bytes) -> bytes:
        whole, closed, rest = chunk.rpartition(CLOSE)
        if not closed:
            self.rest += chunk
            return b""
        parts = b"".join([self.rest, whole]).replace(CLOSE, OPEN).split(OPEN)
        self.rest, self.state = bytearray(rest), parts[-1][:1]
        if parts[-1].startswith(ENDED + b"{"):
            self.summary = parts.pop()[1:]
        self.entries = b"".join([note[1:] for note in parts[1::2]])
        return b"".join(parts[::2])


class Journal:
    """The entries for all that one client has been sent."""

    def __init__(self, tag: str = "") -> None:
        self._nonce, self._created = tag + uuid.uuid4().hex[len(tag) :], int(time.time())
        self.entries = bytearray()
        self.is_complete = True  # or the stream can no longer move

    @property
    def ticket(self) -> Ticket:
        return Ticket(self._nonce, self._created, len(self.entries))

    def add(self, entries: bytes) -> None:
        if len(self.entries) + len(entries) > MAX_JOURNAL_BYTES:
            self.give_up()
        elif self.is_complete:
            self.entries += entries

    def give_up(self) -> None:
        self.entries, self.is_complete = bytearray(), False
