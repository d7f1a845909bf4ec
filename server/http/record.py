"""What is known of one request, for its line in the log, the metrics and its span. No prompt or reply is in it."""

import contextvars
import re
import time
from dataclasses import dataclass, field
from typing import Any

import msgspec

QUOTATION = re.compile(r""":|(?<!\w)['"]""")  # in an error's message, a request's own words come only after this
HANDLER = re.compile(
    r"(?:/client/v4/accounts/[^/]+/ai)?"
    r"(/run|/v1/(?:(?:chat/)?completions|responses|messages(?:/count_tokens)?|models|files|batches)|/(?:de)?tokenize)"
    r"(?:/|$)"
)
LEFT = 499  # as nginx has it: the client left before there was a status


class Summary(msgspec.Struct, omit_defaults=True):
    """The part that only a replica knows, and that it tells a router."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    ended: str = ""
    error_status: int | None = None  # which may come in a stream whose own is 200
    error_code: str | None = None
    reason: str | None = None


@dataclass
class Record:
    id: str = ""
    method: str = ""  # HTTP's, or else QUEUED or PREFILL
    route: str = ""
    is_http: bool = False
    account: str | None = None  # its digest
    status: int = LEFT
    summary: Summary = field(default_factory=Summary)
    more: dict[str, Any] = field(default_factory=dict)  # fields that only some lines have
    traceparent: str = ""
    began: float = field(default_factory=time.monotonic)

    @property
    def handler(self) -> str:
        """The route without any id or name, if it is one of the API's."""
        return found[1] if (found := HANDLER.match(self.route)) else ""

    @property
    def outcome(self) -> int:
        return self.summary.error_status or self.status

    def note_error(self, status: int, message: str, code: str | None = None) -> None:
        """A 503 tells of the server alone, so all of it is kept."""
        own, reason = self.summary, message if status == 503 else QUOTATION.split(message, 1)[0]
        own.ended, own.error_status, own.error_code, own.reason = "error", status, code, reason[:300].rstrip(" .")

    def note_first_token(self, now: float, queue_seconds: float | None = None) -> None:
        if self.summary.first_token_seconds is None:
            self.summary.first_token_seconds, self.summary.queue_seconds = now - self.began, queue_seconds

    def adopt(self, summary: Summary | None) -> None:
        """A replica's. The time to a stream's first token stays the router's own, which counts every attempt."""
        if summary:
            summary.first_token_seconds = self.summary.first_token_seconds or summary.first_token_seconds
            self.summary = summary

    def note_ending(self, ending: str) -> None:
        """Of one of its choices."""
        if not self.summary.error_status and ending not in (own := self.summary.ended).split(","):
            self.summary.ended = f"{own},{ending}" if own else ending


current_record = contextvars.ContextVar[Record]("record")


def this_record() -> Record:
    """Outside a request, one that nobody reads."""
    return current_record.get(None) or Record()
