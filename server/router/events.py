"""The little that the router knows of server-sent events."""

import re

TO_LAST_BLANK_LINE = re.compile(rb".*\n\r?\n", re.DOTALL)
# What each dialect sends while it waits for the first token.
PREAMBLE = re.compile(rb"(?::.*\n\n?|event: (?:ping|message_start|response\.(?:created|in_progress))\ndata: .*\n\n)*")
OPENING = re.compile(rb"^event: (?:message_start|response\.created)\ndata: .*\n\n", re.MULTILINE)
# A Responses stream also reports a prompt that is too long, which would be so anywhere.
FAILURE = re.compile(rb'data: \{"error"|event: error\n|event: response\.failed\n.*"code": ?"server_error"')
# How a server of any release says that its engine died or froze under a request.
CRASH = re.compile(rb'"message": ?"The request was cut short: (?!the server shut down)')
IDENTITY = re.compile(rb'"id":"resp_[0-9a-f]{32}","object":"response","created_at":\d+')
SEQUENCE_NUMBER = re.compile(rb'(?<="sequence_number":)\d+(?=\}$)', re.MULTILINE)


def after_preamble(events: bytes) -> bytes:
    return PREAMBLE.sub(b"", events, count=1)


class WholeEvents:
    """Keeps back the start of an event until its end arrives, so that an error can follow whatever was sent."""

    def __init__(self) -> None:
        self.rest = bytearray()

    def add(self, chunk: bytes) -> bytes:
        searched = max(len(self.rest) - 2, 0)
        self.rest += chunk
        whole = TO_LAST_BLANK_LINE.match(self.rest, searched)
        end = whole.end() if whole else 0
        events = bytes(self.rest[:end])
        del self.rest[:end]
        return events


class Splice:
    """Makes one stream of several replicas', with one opening, one identity and one numbering."""

    def __init__(self) -> None:
        self._opening = self._last = b""
        self._has_moved, self._is_past_preamble, self._numbered = False, False, 0

    def move(self) -> None:
        if self._opening and not self._has_moved:
            self._has_moved, self._numbered = True, int([-1, *SEQUENCE_NUMBER.findall(self._last)][-1]) + 1

    def add(self, events: bytes) -> bytes:
        if self._has_moved:
            events = OPENING.sub(b"", events)
            if identity := IDENTITY.search(self._opening):  # a replica that takes no tickets makes its own
                events = IDENTITY.sub(identity[0], events)
            return SEQUENCE_NUMBER.sub(self._next_number, events)
        if not self._is_past_preamble:
            self._opening = self._opening or b"".join(OPENING.findall(events))
            self._is_past_preamble = bool(after_preamble(events))
        self._last = events
        return events

    def _next_number(self, _: re.Match[bytes]) -> bytes:
        self._numbered += 1
        return b"%d" % (self._numbered - 1)
