"""What a router and its replicas tell each other, so that a stream can go on elsewhere.

A router sends a `Ticket` with a request. The replica then follows each write of the stream with a note of the tokens
that it stands for. The router takes the notes out and keeps them: they are the journal. To move the stream, it sends
the request again with the journal ahead of the body, which a replica that knows no tickets can only refuse.

    write    events OPEN state entries CLOSE
    entry    [choice, [token, ...], checksum, cached tokens] and a newline

A stream that has ended has one more note, with a `Summary` for the router's log. Any other response has it in HEADER.

Nothing here is signed. A ticket counts only if `Connection` names it, so no proxy that obeys HTTP lets a client's
through, and one that is forged gives its sender only a reply that begins with tokens of their choosing.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import msgspec
from starlette.datastructures import Headers

from ..chat.completion import Completion, Progress
from ..chat.errors import InvalidRequest
from ..chat.sampling import Count
from .record import Summary

HEADER, VERSION = "x-ascua-journal", "1"  # a stream that has notes answers with the version alone
MAX_JOURNAL_BYTES = 32 * 2**20
OPEN, CLOSE = b"\x02", b"\x03"  # JSON escapes them, so no text can
RUNNING, DRAINING, ENDED = b"r", b"d", b"e"  # a stream that breaks off without the last may go on elsewhere

_TICKET = re.compile(VERSION + r" ([0-9a-f]{32}) ([0-9]{1,12}) ([0-9]{1,9})")
_encode_entries = msgspec.json.Encoder().encode_lines
_decode_entries = msgspec.json.Decoder(tuple[Count, list[Count], Count, Count]).decode_lines


class Ticket(NamedTuple):
    """The router names and dates a reply, so that every replica does so alike."""

    nonce: str
    created: int
    journal_bytes: int

    @classmethod
    def read(cls, headers: Headers) -> Self | None:
        found = _TICKET.fullmatch(headers.get(HEADER, ""))
        if not found or headers.get("connection") != HEADER or int(found[3]) > MAX_JOURNAL_BYTES:
            return None
        return cls(found[1], int(found[2]), int(found[3]))

    def headers(self) -> list[tuple[str, str]]:
        return [("connection", HEADER), (HEADER, f"{VERSION} {self.nonce} {self.created} {self.journal_bytes}")]


class Recorder:
    """Makes one stream's notes."""

    def __init__(self, replayed: Iterable[Completion]) -> None:
        self._checksums = {piece.index: piece.checksum(0) for piece in replayed}
        self._entries: list[tuple[int, list[int], int, int]] = []

    def add(self, pieces: list[Completion]) -> None:
        """Those that show nothing wait for the next write."""
        for piece in pieces:
            checksum = self._checksums[piece.index] = piece.checksum(self._checksums.get(piece.index, 0))
            self._entries.append((piece.index, piece.token_ids, checksum, piece.cached_tokens))

    def noting(self, events: Iterable[bytes], state: bytes) -> Iterator[bytes]:
        """The events and then, if there were any, their note."""
        last = None
        for last in events:
            yield last
        if last is not None:
            yield self.note(state)

    def note(self, state: bytes) -> bytes:
        entries, self._entries = self._entries, []
        return b"".join([OPEN, state, _encode_entries(entries), CLOSE])


def last_note(summary: Summary) -> bytes:
    return b"".join([OPEN, ENDED, msgspec.json.encode(summary), CLOSE])


def read_journal(journal: bytes) -> dict[int, Progress]:
    """By choice."""
    choices: dict[int, Progress] = {}
    try:
        entries = _decode_entries(journal)
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"The stream cannot be continued: its journal is malformed ({error}).") from None
    for index, tokens, checksum, cached_tokens in entries:
        own = choices[index] = choices.get(index) or Progress(cached_tokens)
        own.tokens += tokens
        own.checksum = checksum
    return choices
