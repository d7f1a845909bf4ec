"""The little that the router knows of server-sent events."""

import re

ERROR_OPENINGS = (b'data: {"error"', b"event: error\n")
TO_LAST_BLANK_LINE = re.compile(rb".*\n\r?\n", re.DOTALL)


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
