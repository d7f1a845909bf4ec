"""The little that the router knows of server-sent events."""

import re

import msgspec

from ..api.errors import ApiError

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


def error_event(path: str, error: ApiError) -> bytes:
    """The last event of a failed stream, as the route's clients expect it."""
    if path.endswith("/v1/messages"):
        name, data = "error", {"error": {"type": "api_error", "message": error.message}}
    elif path.endswith("/v1/responses"):  # Codex reads `response`, and OpenAI's SDK raises on `error`
        failure = {"code": "server_error", "message": error.message}
        name, data = "response.failed", {"response": {"status": "failed", "error": failure}} | error.body()
    else:
        return b"data: %s\n\n" % msgspec.json.encode(error.body())
    return b"event: %s\ndata: %s\n\n" % (name.encode(), msgspec.json.encode({"type": name} | data))
