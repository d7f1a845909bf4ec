"""Kimi: a section of calls, each an id that holds the name, then JSON."""

import itertools
from collections.abc import Callable
from typing import Any

from ..conversation import Json
from .base import Part, Syntax, arguments_rule, literal
from .typescript import declare

SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, ARGUMENTS, END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"


class Kimi(Syntax):
    OPENERS, MARKERS = (SECTION, CALL), (END_SECTION, ARGUMENTS, END_CALL)

    def __init__(self, schemas: dict[str, Json]) -> None:
        super().__init__(schemas)
        self._state, self._id = "between", []  # or id, blank (no argument has begun) or arguments

    @staticmethod
    def prepare(messages: list[Json], tools: list[Json], hide: Callable[[str], str]) -> Json:
        """The model imitates foreign ids, and then names no tool. Clients may use one id twice, even in one turn."""
        numbers, unanswered = itertools.count(), {}
        for message in messages:
            if calls := message.get("tool_calls"):
                unanswered = {}
                for call in calls:
                    theirs, call["id"] = call["id"], f"functions.{call['function']['name']}:{next(numbers)}"
                    unanswered.setdefault(theirs, []).append(call["id"])
            if message["role"] == "tool" and (ours := unanswered.get(message.get("tool_call_id", ""))):
                message["tool_call_id"] = ours.pop(0)
        tools = _sorted(tools)
        return {"tools": tools, "tools_ts_str": declare(tools)} if tools else {}

    @staticmethod
    def grammar(schemas: dict[str, Json], may_repeat: bool, token: Callable[[str], str]) -> str:
        choices = [
            f"{literal(f'functions.{name}:')} /[0-9]{{1,5}}/ {token(ARGUMENTS)} a{n}" for n, name in enumerate(schemas)
        ]
        rules = [
            f"calls: {token(SECTION)} call{'+' * may_repeat} {token(END_SECTION)}",
            f"call: {token(CALL)} ({' | '.join(choices)}) {token(END_CALL)}",
        ]
        return "\n".join(rules + [f"a{n}: {arguments_rule(schema)}" for n, schema in enumerate(schemas.values())])

    def read_marker(self, marker: str) -> list[Part]:
        parts, self.is_inside = [], marker != END_SECTION
        if self._state == "id":
            parts, self._state = [Part("call", self._name())], "blank"
        if marker == ARGUMENTS:
            return parts
        if self._state == "blank":
            parts.append(Part("arguments", "{}"))
        self.completed += self._state != "between"
        self._state, self._id = "id" if marker == CALL else "between", []
        return parts

    def read_text(self, text: str) -> list[Part]:
        if self._state == "id":
            self._id.append(text)
            return []
        if self._state == "arguments":
            return [Part("arguments", text)]
        if not text.strip():
            return []
        if self._state == "between":
            self.is_inside = False
            return [Part("text", text)]
        self._state = "arguments"
        return [Part("arguments", text.lstrip())]

    def _name(self) -> str:
        id = "".join(self._id).strip().removeprefix("functions.")
        name, _, number = id.rpartition(":")
        if number.strip().isdecimal():
            return name or (next(iter(self.schemas)) if len(self.schemas) == 1 else id)
        return id


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value
