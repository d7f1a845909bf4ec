"""GLM: a name, then keys and values. A string is raw and all else is JSON, so only the schema tells them apart."""

from collections.abc import Callable

import msgspec
import regex

from ..conversation import Json, arguments_object
from ..parameters import Signature
from . import glm_grammar
from .base import Part, Syntax, json_string
from .glm_grammar import CALL, END_CALL, END_KEY, END_VALUE, KEY, VALUE
from .pairs import kind_of
from .unread import END, END_THINK, ENDING, MARKED, Undecided, Unread

_NAME = rf"{CALL}\s*+(?P<name>[^\s{MARKED}]{{1,1024}}+)\s*+(?P<rest>)"
_KEY = rf"{KEY}++(?P<key>[^{MARKED}]{{1,1024}}+)"
_PAIR = rf"{_KEY}{END_KEY}\s*+{VALUE}"
_SHORT_HEAD, _LONG_HEAD = regex.compile(rf"{_NAME}[{KEY}{END_CALL}{END}]"), regex.compile(_NAME + _PAIR)
_NEXT_KEY = regex.compile(rf"{END_VALUE}?+\s*+{_KEY}(?:{END_KEY}++\n?+(?P<rest>)\s*+(?P<then>.)|(?P<then>{VALUE}))")
_CLOSING = regex.compile(rf"{END_VALUE}?+\s*+(?P<then>.)")
_SAMPLE = regex.compile(rf"\s*+{_NAME}(?:{_PAIR}[^{VALUE}{END_VALUE}{END}]*+{END_VALUE}[^{MARKED}]*+)++{END_CALL}")
_STOP, _SPACE = regex.compile(f"[{END_VALUE}{CALL}{END}]"), regex.compile(r"\s*+(?P<then>.)")
UNKNOWN = Signature({}, (), frozenset())


class Glm(Syntax):
    """Nothing in a value is escaped, so a marker ends one only if the format goes on from there.

    It forgives a missing or doubled marker, which the models do produce, and never drops the text around one.
    """

    MARKERS, STRIPS_TEXT = CALL + END_CALL + KEY + END_KEY + VALUE + END_VALUE, True
    LANDMARKS = regex.compile(rf"(?P<thought>{END_THINK})|{END_CALL}\s*+(?P<thought>[^{MARKED}])|[{VALUE}{END}]")
    QUOTED = regex.compile(f"{VALUE}[^{VALUE}{END_VALUE}{END}]*+{END_VALUE}")
    calls_rule, tool_rule = staticmethod(glm_grammar.calls_rule), staticmethod(glm_grammar.tool_rule)

    def __init__(self, tools: dict[str, Signature]) -> None:
        super().__init__(tools)
        self._tool, self._separator, self._given = UNKNOWN, "{", set[str]()
        self._key: str | None = None  # of the value that is being read
        self._held: list[str] | None = []  # that value, until it is known to be a string and is streamed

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
            for result in results:  # or GLM-5.3's template sorts them again, in quadratic time
                result.pop("tool_call_id", None)
        return {"tools": tools} if tools else {}

    def head(self, unread: Unread, at: int) -> regex.Match[str] | None:
        """A name that no tool has is taken for one only if an argument follows."""
        found = unread.peek(_SHORT_HEAD, at, far=True)
        if found and found.partial:  # the reply was cut short
            if any(name.startswith(found[0][1:].strip()) for name in self.tools):
                raise Undecided
            return None
        return found if not found or found["name"] in self.tools else unread.peek(_LONG_HEAD, at)

    def read(self, unread: Unread) -> list[Part]:
        if not self.is_inside and (head := self.head(unread, unread.at)):
            unread.take(head.start("rest"))
            self._tool = self.tools.get(head["name"], UNKNOWN)
            self.is_inside, self._separator, self._given = True, "{", set()
            return [Part("call", head["name"])]
        if unread.is_plain:
            return self._add(unread.take())
        if unread.next == END and self._key is not None:  # a value that broke off must not look whole
            self.is_inside = False
            return self.flush()
        if (key := self._next_key(unread)) is not None:
            parts, self._key = self._end_value(), key
            return parts
        if (end := self._end_of_call(unread)) is not None:
            unread.take(end)
            parts, self.is_inside = self._end_value(), False
            return [*parts, Part("arguments", "{}" if self._separator == "{" else "}")]
        return self._add(unread.take(_end_of_samples(unread)))

    def flush(self) -> list[Part]:
        if not self._held:
            return []
        text, self._held = "".join(self._held), []
        return [self._pair(text if self._types and "string" not in self._types else json_string(text)[:-1])]

    def _next_key(self, unread: Unread) -> str | None:
        """One that is not yet given. If the tool lists it, one of the three markers around it may be missing."""
        if not (found := unread.peek(_NEXT_KEY)):
            return None
        key, is_opened = found["key"].strip(), found["then"] == VALUE
        markers = (self._key is None or unread.next == END_VALUE) + (END_KEY in found[0]) + is_opened
        if not key or key in self._given or markers + (key in self._tool.types) < 3:
            return None
        self._given.add(key)
        unread.take(found.end() if is_opened else found.start("rest"))
        return key

    def _end_of_call(self, unread: Unread) -> int | None:
        if unread.next not in (END_VALUE, END_CALL, END) or not (closing := unread.peek(_CLOSING)):
            return None
        then = closing["then"]
        if then == END or (then == CALL and self.head(unread, closing.start("then"))):
            return closing.start("then")
        if self._key is None:
            return closing.end() if then == END_CALL else None
        if unread.next == END_CALL:  # without END_VALUE
            after = unread.peek(_SPACE, closing.end())
            is_last = after and (after["then"] == END or self.head(unread, after.start("then")))
            return closing.end() if is_last else None
        # Text may follow a call. But if another END_VALUE comes before any other call, this one was text too.
        stop = unread.search(_STOP, unread.at + 1)
        while stop and stop[0] == CALL and not (then == END_CALL and self.head(unread, stop.start())):
            stop = unread.search(_STOP, stop.end())
        if stop and stop[0] == END_VALUE:
            return None
        return closing.end() if then == END_CALL else unread.at + 1 if stop else None

    @property
    def _types(self) -> tuple[str, ...]:
        return self._tool.types.get(self._key or "", self._tool.others)

    def _add(self, text: str) -> list[Part]:
        if self._held is None:
            return [Part("arguments", json_string(text)[1:-1])]
        self._key = self._key or ""  # text that belongs to no key is kept too
        self._held.append(text)
        if {*self._types, "null"} != {"string", "null"} or "null".startswith(whole := "".join(self._held)):
            return []
        self._held = None
        return [self._pair(json_string(whole)[:-1])]

    def _end_value(self) -> list[Part]:
        if self._held is None:
            parts = [Part("arguments", '"')]
        else:
            parts = [] if self._key is None else [self._pair(self._typed("".join(self._held)))]
        self._key, self._held = None, []
        return parts

    def _typed(self, text: str) -> str:
        """Numbers keep their digits."""
        try:
            value = msgspec.json.format(text, indent=-1)
        except (ValueError, RecursionError):
            return json_string(text)
        kind = "integer" if value.lstrip("-").isdecimal() else kind_of(value)
        is_listed = kind in self._types or (kind == "integer" and "number" in self._types)
        return value if kind != "string" and (is_listed or "string" not in self._types) else json_string(text)

    def _pair(self, value: str) -> Part:
        separator, self._separator = self._separator, ","
        return Part("arguments", f"{separator}{json_string(self._key or '')}:{value}")


def _end_of_samples(unread: Unread) -> int | None:
    """Whole calls in a value, as in a file about this format, are part of it unless the reply ends with them."""
    end = unread.at
    while unread.next == CALL and end < len(unread.text) and (sample := unread.peek(_SAMPLE, end, far=True)):
        end = sample.end()
    if end == unread.at:
        return None
    ending = unread.peek(ENDING, end, far=True)
    return None if ending and not ending.partial else end
