"""GLM: a name, then keys and values. A string is raw and all else is JSON, so only the schema tells them apart."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from ..conversation import Json, arguments_object
from .base import Part, Syntax, json_rule, literal

CALL, END_CALL = "<tool_call>", "</tool_call>"
KEY, END_KEY, VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
MOST_BRANCHES = 256


class Glm(Syntax):
    """It forgives a missing or doubled marker, which the models do produce, and never drops the text around one."""

    OPENERS, MARKERS, STRIPS_TEXT = (CALL,), (END_CALL, KEY, END_KEY, VALUE, END_VALUE), True

    def __init__(self, schemas: dict[str, Json]) -> None:
        super().__init__(schemas)
        self._state = "name"  # or key, keyed (no value has begun), value, or string (a value that is being streamed)
        self._held: list[str] = []
        self._name, self._key, self._types, self._separator = "", "", set[str](), "{"

    @staticmethod
    def prepare(messages: list[Json], tools: list[Json], hide: Callable[[str], str]) -> Json:
        """Results have no ids in the prompt, so they must be in the order of their calls."""
        for index, message in enumerate(messages):
            if not (calls := message.get("tool_calls")):
                continue
            for call in calls:
                call["function"]["arguments"] = arguments_object(call["function"]["arguments"])
            places, end = {call["id"]: place for place, call in enumerate(calls)}, index + 1
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            results = messages[index + 1 : end]
            messages[index + 1 : end] = sorted(results, key=lambda result: places.get(result.get("tool_call_id"), end))
        return {"tools": tools} if tools else {}

    @staticmethod
    def grammar(schemas: dict[str, Json], may_repeat: bool, token: Callable[[str], str]) -> str:
        """Arguments come in the schema's order. GLM-4.5 and 4.6 put a newline between the pieces."""
        choices, rules, gap = [], [], '"\\n"?'
        for number, (name, schema) in enumerate(schemas.items()):
            pairs = []
            for place, (key, own) in enumerate(schema.get("properties", {}).items()):
                rules.append(f"v{number}_{place}: {' | '.join(_value_rules(own, schema))}")
                pair = f"{token(KEY)} {literal(key)} {token(END_KEY)} {gap} "
                pair += f"{token(VALUE)} v{number}_{place} {token(END_VALUE)}"
                pairs.append(f"({pair} {gap}){'' if key in schema.get('required', ()) else '?'}")
            choices.append(" ".join([literal(name), gap, *pairs]))
        call = f"call: {token(CALL)} ({' | '.join(choices)}) {token(END_CALL)}"
        return "\n".join([f"calls: call ({gap} call)*" if may_repeat else "calls: call", call, *rules])

    def read_marker(self, marker: str) -> list[Part]:
        parts = self._end_piece(marker) if self.is_inside else []
        if marker in (CALL, END_CALL):
            if self.is_inside:
                parts.append(Part("arguments", "{}" if self._separator == "{" else "}"))
                self.completed += 1
            self._state, self._separator, self.is_inside = "name", "{", marker == CALL
        return parts

    def read_text(self, text: str) -> list[Part]:
        if self._state == "string":
            return [Part("arguments", _dump(text)[1:-1])]
        self._held.append(text)
        if (
            self._state == "value"
            and self._types - {"null"} == {"string"}
            and not "null".startswith("".join(self._held))
        ):
            self._state = "string"
            return [self._pair(_dump(self._take())[:-1])]
        return []

    def _end_piece(self, marker: str) -> list[Part]:
        state, text, self._state = self._state, self._take(), "key"
        if state == "name":
            self._name = text.strip()
            return [Part("call", self._name)]
        if state == "string":
            return [Part("arguments", '"')]
        if state == "key" and marker in (END_KEY, VALUE):
            self._key, state, text = text.strip(), "keyed", ""
            schema = self.schemas.get(self._name, {})
            own = properties.get(self._key) if isinstance(properties := schema.get("properties"), dict) else None
            self._types = {kind for branch in _branches(own, schema) for kind in _types(branch)}
        if state == "keyed" and marker in (END_KEY, VALUE):
            self._state, self._held = "value" if marker == VALUE else "keyed", [text] * bool(text.strip())
            return []
        if state == "key":  # then this is text that belongs to no key
            self._key, self._types = "", set()
            return [self._pair(_dump(text))] if text.strip() else []
        return [self._pair(self._typed(text.removeprefix("\n") if state == "keyed" else text))]

    def _typed(self, text: str) -> str:
        try:
            value = msgspec.json.decode(text)
        except (ValueError, RecursionError):
            return _dump(text)
        kind = JSON_TYPES.get(type(value), "string")
        is_listed = kind in self._types or (kind == "integer" and "number" in self._types)
        return _dump(value) if kind != "string" and (is_listed or "string" not in self._types) else _dump(text)

    def _pair(self, value: str) -> Part:
        separator, self._separator = self._separator, ","
        return Part("arguments", f"{separator}{_dump(self._key)}:{value}")

    def _take(self) -> str:
        text, self._held = "".join(self._held), []
        return text


def _dump(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _branches(schema: Any, root: Json) -> Iterator[Json]:
    """The alternatives that a schema comes to, once its references are followed."""
    pending = [schema]
    for _ in range(MOST_BRANCHES):
        match pending.pop() if pending else None:
            case {"$ref": str(reference)}:
                target: Any = root
                for name in reference.split("/")[1:]:
                    target = target.get(name) if isinstance(target, dict) else None
                pending.append(target)
            case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": [_] as branches}:
                pending += branches
            case {"type": list(names)} as own:
                yield from (own | {"type": name} for name in names)
            case dict(own):
                yield own
        if not pending:
            return


def _values(branch: Json) -> list[Any]:
    return [branch["const"]] if "const" in branch else values if isinstance(values := branch.get("enum"), list) else []


def _types(branch: Json) -> list[str]:
    return (
        [str(branch["type"])]
        if "type" in branch
        else [JSON_TYPES.get(type(value), "string") for value in _values(branch)]
    )


def _value_rules(schema: Any, root: Json) -> Iterator[str]:
    for branch in list(_branches(schema, root)) or [{}]:
        if values := _values(branch):
            fitting = (
                [value for value in values if isinstance(value, str) == (branch["type"] == "string")]
                if "type" in branch
                else values
            )
            yield from (literal(value if isinstance(value, str) else _dump(value)) for value in fitting)
        elif branch.get("type", "string") != "string":
            yield json_rule(branch | {name: root[name] for name in ("$defs", "definitions") if name in root})
        elif pattern := branch.get("pattern"):
            before, after = (
                "" if is_anchored else "(?s:.*)" for is_anchored in (pattern[0] == "^", pattern[-1] == "$")
            )
            inner = re.sub(r"(?<!\\)/", r"\\/", pattern.removeprefix("^").removesuffix("$"))
            yield f"/{before}(?:{inner}){after}/"
        else:
            least, most = int(branch.get("minLength", 0)), int(branch["maxLength"]) if "maxLength" in branch else ""
            yield f"/(?s:.{{{least},{most}}})/"
