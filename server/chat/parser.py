"""A reply's tokens to its reasoning, text and tool calls, one token at a time. A whole reply is these, joined."""

from typing import Literal

import regex

from .syntax.base import Part, Syntax
from .syntax.unread import END, END_THINK, THINK, Undecided, Unread
from .syntax.xtml import CLOSE, FRAME, LAST, OPEN, SEP
from .text import Detokenizer

# Where a reply begins: in a thought, after one, where the model may open one, or in the middle of an answer.
Start = Literal["open", "closed", "optional", "continued"]

_SPACE = regex.compile(r"\s*+(?P<then>.)")
_THOUGHT_END, _ANSWER = regex.compile(f"{CLOSE}think{SEP}"), regex.compile(rf"\s*+{OPEN}response{SEP}")
_PAST_THOUGHT = regex.compile(f"{OPEN}response{SEP}|{FRAME}")
_PAST_CALL = regex.compile(rf"\s*+{FRAME}|\s++(?=[{OPEN}{END}])")


class Parser:
    """A marker counts only where the format puts one. Anywhere else it is the text that it spells."""

    def __init__(
        self, detokenizer: Detokenizer, markers: dict[int, str], calls: Syntax | None, start: Start, *, strips: bool
    ) -> None:
        """With `strips`, text does not begin with a newline."""
        self._detokenizer, self._markers, self._calls, self._strips = (
            detokenizer,
            markers,
            calls,
            strips and start != "continued",
        )
        self._is_thinking, self._may_think = start == "open", start in ("closed", "optional")
        self._has_text, self._has_called = start == "continued", False
        self._unread, self._arrived = Unread(), list[str]()
        self._patience = 0  # characters to wait for, before a long undecided stretch is read again

    @property
    def is_thinking(self) -> bool:
        return self._is_thinking and self._unread.is_empty

    def add(self, token: int) -> list[Part]:
        in_call = self._calls is not None and (self._calls.is_inside or not self._unread.is_empty)
        if marker := self._markers.get(token):
            text = self._detokenizer.interrupt() + marker
        else:
            text = self._detokenizer.add(token, show_special=in_call)
            if not in_call and self._unread.is_empty and (self._is_thinking or self._has_text):  # as it mostly is
                return [Part("reasoning" if self._is_thinking else "text", text)]
        self._arrived.append(text)
        self._patience -= len(text)
        return self._read() if self._patience <= 0 else []

    def finish(self, *, is_cut: bool) -> list[Part]:
        self._arrived += [] if is_cut else [END]
        self._unread.is_over = True
        return self._read() + (self._calls.flush() if self._calls else [])

    def _read(self) -> list[Part]:
        unread, parts = self._unread, []
        unread.extend("".join(self._arrived))
        self._arrived, self._patience = [], 0
        try:
            while not unread.is_empty:
                parts += self._step(unread)
        except Undecided:
            self._patience = (len(unread.text) - unread.at) // 64  # which keeps the work linear
        return parts

    def _step(self, unread: Unread) -> list[Part]:
        if self._calls and self._calls.is_inside:
            return self._calls.read(unread)
        return self._think(unread) if self._is_thinking else self._answer(unread)

    def _answer(self, unread: Unread) -> list[Part]:
        calls = self._calls
        if self._may_think and unread.next == THINK:
            self._is_thinking, self._may_think = True, False
            unread.take()
            return []
        space = self._has_called and not self._has_text and unread.peek(_SPACE)
        if calls and space and (space["then"] == END or calls.head(unread, space.start("then"))):
            unread.take(space.start("then"))  # it only sets calls apart
        may_be_spelt = calls and calls.SPELT_OPENER and not self._has_text
        if calls and (may_be_spelt or not unread.is_plain) and calls.head(unread, unread.at):
            return self._call(calls, unread)
        return self._show(unread.take(unread.at + 1 if may_be_spelt else None))

    def _think(self, unread: Unread) -> list[Part]:
        calls, end = self._calls, None
        if unread.next == END_THINK:
            self._is_thinking = False
            unread.take()
            return []
        is_head = calls and not unread.is_plain and calls.head(unread, unread.at)
        if calls and is_head and (end := calls.thought_resumes(unread)) is None:
            return self._call(calls, unread)
        return [Part("reasoning", unread.take(end))]

    def _call(self, calls: Syntax, unread: Unread) -> list[Part]:
        self._is_thinking = self._may_think = self._has_text = False
        self._has_called = True
        return calls.read(unread)

    def _show(self, text: str) -> list[Part]:
        if self._strips:
            text = text.lstrip("\n")
            self._strips = not text
        if text.strip():
            self._has_text, self._may_think = True, False
        return [Part("text", text)]


class XtmlParser(Parser):
    """Kimi K3's thought and answer are elements, and the prompt opens one of them."""

    def _answer(self, unread: Unread) -> list[Part]:
        calls = self._calls
        if not self._has_text and (markup := unread.peek(_PAST_CALL if self._has_called else _ANSWER)):
            unread.take(markup.end())
            return []
        if not unread.is_plain:
            if calls and calls.head(unread, unread.at):
                return self._call(calls, unread)
            if last := unread.peek(LAST):
                unread.take(last.end())
                return []
        self._has_text = True
        return [Part("text", unread.take())]

    def _think(self, unread: Unread) -> list[Part]:
        """A later element ends the thought only if nothing else does."""
        if end := unread.peek(_THOUGHT_END):
            unread.take(end.end())
        elif not unread.peek(_PAST_THOUGHT):
            return [Part("reasoning", unread.take())]
        elif end := unread.search(_THOUGHT_END, unread.at):
            return [Part("reasoning", unread.take(end.start()))]
        self._is_thinking = False
        return []
