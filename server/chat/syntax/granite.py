"""Granite 3: one marker, then a JSON list of objects with a name and arguments."""

import json
from collections.abc import Callable

from ..conversation import Json, arguments_object
from ..template import Markup
from .base import Part, Syntax, arguments_rule, literal

CALLS = "<|tool_call|>"


class Granite(Syntax):
    OPENERS, MARKERS = (CALLS,), ()
    SPELT_OPENER = "<tool_call>"  # what 3.1 writes, whatever its prompt says

    def __init__(self, schemas: dict[str, Json]) -> None:
        super().__init__(schemas)
        self._depth, self._in_string, self._is_escaped = 0, False, False  # the depth within a call, whose own is 1
        self._field: list[str] = []  # the key, or then the value, that is being read
        self._key: str | None = None
        self._is_named = self._has_arguments = False
        self._early: list[str] = []  # arguments that came before the name

    @staticmethod
    def prepare(messages: list[Json], tools: list[Json], hide: Callable[[str], str]) -> Json:
        """Its template prints only a message's content."""
        for message in messages:
            if calls := [call["function"] for call in message.pop("tool_calls", ())]:
                listed = [{"name": call["name"], "arguments": arguments_object(call["arguments"])} for call in calls]
                message["content"] = Markup(
                    hide(message["content"]) + CALLS + hide(json.dumps(listed, ensure_ascii=False))
                )
        return {"tools": tools} if tools else {}

    @staticmethod
    def grammar(schemas: dict[str, Json], may_repeat: bool, token: Callable[[str], str]) -> str:
        heads = [literal(f'{{"name": {literal(name)}, "arguments": ') for name in schemas]
        rules = [
            f'calls: {token(CALLS)} "[" call {'(", " call)*' * may_repeat} "]"',
            f'call: ({" | ".join(f"{head} a{n}" for n, head in enumerate(heads))}) "}}"',
        ]
        return "\n".join(rules + [f"a{n}: {arguments_rule(schema)}" for n, schema in enumerate(schemas.values())])

    def read_marker(self, marker: str) -> list[Part]:
        self.is_inside = True
        return []

    def read_text(self, text: str) -> list[Part]:
        parts = []
        for index, character in enumerate(text):
            if self._depth:
                parts += self._read_in_call(character)
            elif character == "{":
                self._depth, self._is_named, self._has_arguments = 1, False, False
            elif character not in "[, \n\t\r":
                self.is_inside = False
                return [*parts, Part("text", text[index + (character == "]") :])]
        return parts

    def _read_in_call(self, character: str) -> list[Part]:
        if self._in_string:
            self._in_string = self._is_escaped or character != '"'
            self._is_escaped = not self._is_escaped and character == "\\"
        elif self._depth == 1 and character in ":,}":
            return self._end_field(character)
        elif self._depth == 1 and character.isspace():
            return []
        else:
            self._in_string = character == '"'
            self._depth = max(1, self._depth + (character in "{[") - (character in "}]"))
        if self._key not in ("arguments", "parameters"):
            self._field.append(character)
            return []
        self._has_arguments = True
        if self._is_named:
            return [Part("arguments", character)]
        self._early.append(character)
        return []

    def _end_field(self, delimiter: str) -> list[Part]:
        text, key, parts = "".join(self._field).strip('"'), self._key, []
        self._field, self._key = [], text if delimiter == ":" else None
        if not self._is_named and (key == "name" or delimiter == "}"):
            parts = [Part("call", text if key == "name" else ""), Part("arguments", "".join(self._early))]
            self._is_named, self._early = True, []
        if delimiter == "}":
            self._depth, self.completed = 0, self.completed + 1
            parts += [] if self._has_arguments else [Part("arguments", "{}")]
        return parts
