"""A reply's tokens to its reasoning, text and tool calls, one token at a time. A whole reply is these, joined."""

from .syntax.base import Part, Syntax
from .text import Detokenizer

THINK, END_THINK = "<think>", "</think>"


class Parser:
    def __init__(
        self,
        detokenizer: Detokenizer,
        markers: dict[int, str],
        calls: Syntax | None,
        *,
        is_thinking: bool,
        strips: bool,
    ) -> None:
        """With no markers, all is text. With `strips`, text does not begin with a newline."""
        self._detokenizer, self._markers, self.calls = detokenizer, markers, calls
        self.is_thinking, self._strips, self._has_text = is_thinking, strips, False
        self._held = ""  # it may be the start of a spelt opener

    def add(self, token: int) -> list[Part]:
        calls, marker = self.calls, self._markers.get(token)
        if calls and marker in (calls.OPENERS + calls.MARKERS if calls.is_inside else calls.OPENERS):
            self.is_thinking = self._has_text = False  # both families may begin a call without closing their thought
            return calls.read_marker(str(marker))
        if calls and calls.is_inside:
            parts = calls.read_text(
                marker or self._detokenizer.add(token)
            )  # in an argument, a marker is as it is spelt
            return [part for part in parts if not (marker and part.kind == "text")]
        if marker:
            self.is_thinking = marker != END_THINK and (self.is_thinking or (marker == THINK and not self._has_text))
            return []
        text = self._detokenizer.add(token)
        if self.is_thinking:
            return [Part("reasoning", text)]
        if self._strips and not self._has_text:
            text = text.lstrip("\n")
        if calls and calls.SPELT_OPENER and not self._has_text:
            text, self._held, opener = self._held + text, "", calls.SPELT_OPENER
            if text.lstrip().startswith(opener):
                return calls.read_marker(opener) + calls.read_text(text.lstrip().removeprefix(opener))
            if text.strip() and opener.startswith(text.lstrip()):
                text, self._held = "", text
        self._has_text |= bool(text.strip())
        return [Part("text", text)]

    def flush(self) -> list[Part]:
        """At the end of a reply that was not cut short."""
        return [Part("text", self._held)]
