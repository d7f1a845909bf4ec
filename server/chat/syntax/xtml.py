"""Kimi K3's XTML: calls and arguments are elements. A tag is a marker, plain text and another marker."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from operator import itemgetter

import msgspec
import regex

from ..conversation import Json
from ..errors import InvalidRequest
from ..parameters import Signature
from .base import Part, Syntax, Token, json_string, literal
from .pairs import pairs_rule
from .unread import END, MARKED, Unread, marker

OPEN, CLOSE, SEP = marker("<|open|>"), marker("<|close|>"), marker("<|sep|>")

# The tags that stand between an answer, its calls and the end.
FRAME = rf"(?:{CLOSE}(?:response|call|tools|message)|{OPEN}tools){SEP}"
_FRAMES = rf"(?:{FRAME}\s*+){{0,8}}+"
_CALL = rf'{OPEN}call tool="(?P<name>[^"{MARKED}]{{1,8192}}+)"[^{MARKED}]{{0,64}}+{SEP}'
_ARGUMENT = rf'{OPEN}argument key="(?P<key>[^"{MARKED}]*+)"(?P<type>[^{MARKED}]{{0,64}}+){SEP}'
_END_VALUE = rf"{CLOSE}(?:argument|json){SEP}\s*+"

LAST = regex.compile(_FRAMES + END)
_HEAD = regex.compile(_FRAMES + _CALL)
_NEXT = regex.compile(rf"\s*+(?:{_ARGUMENT}|{OPEN}json[^{MARKED}]{{0,64}}+{SEP})")
_AFTER_VALUE = regex.compile(
    rf"{_END_VALUE}(?P<rest>)(?:{_ARGUMENT}|{FRAME}|{END})|(?P<rest>){CLOSE}call{SEP}{_FRAMES}{END}"
)
_SAMPLE = regex.compile(rf"{_CALL}(?:{_ARGUMENT}[^{MARKED}]*+{_END_VALUE})*+{CLOSE}call{SEP}")


class Xtml(Syntax):
    """A value says what type it has. A string is raw, so a tag ends it only if the format goes on from there."""

    MARKERS = OPEN + CLOSE + SEP

    def __init__(self, tools: dict[str, Signature]) -> None:
        super().__init__(tools)
        self._separator = "{"  # empty once the arguments have come as one block of JSON
        self._add: Callable[[str], list[Part]] | None = None  # takes the text of the value that is being read
        self._held: list[str] = []  # that value, if it is neither a string nor a block

    @staticmethod
    def prepare(messages: list[Json], tools: list[Json], hide: Callable[[str], str]) -> Json:
        """Results have no ids in the prompt. Each gets its `tool` and `index`, in the order of the calls."""
        calls, ordered = _Calls([]), []
        for role, group in itertools.groupby(messages, itemgetter("role")):
            own = list(group)
            ordered += calls.matched(own) if role == "tool" else own
            if role == "assistant":
                calls = _Calls(own[-1].get("tool_calls", []))
        messages[:] = ordered
        return {}

    @staticmethod
    def calls_rule(may_repeat: bool, token: Token) -> str:
        call = f"({token(OPEN)} tool {tag(CLOSE, 'call', token)}){'+' * may_repeat}"
        return f"calls: {tag(OPEN, 'tools', token)} {call} {tag(CLOSE, 'tools', token)}"

    @staticmethod
    def tool_rule(rule: str, name: str, schema: Json | None, token: Token) -> str:
        def pair(key: str | None, kind: str, value: str) -> str:
            text = f'argument key="{escape(key or "")}" type="{kind}"'
            opening = f'/argument key="[^"]*" type="{kind}"/' if key is None else literal(text)
            return f"{token(OPEN)} {opening} {token(SEP)} {value} {tag(CLOSE, 'argument', token)}"

        head = f"""{literal(f'call tool="{escape(name)}" index="')} /[1-9][0-9]{{0,3}}"/ {token(SEP)}"""
        if schema is None:
            return f"{rule}: {head} ({pair(None, '[a-z]{1,8}', 'TEXT?')})*"
        return pairs_rule(rule, head, schema, pair, is_typed=True)

    def head(self, unread: Unread, at: int) -> regex.Match[str] | None:
        return unread.peek(_HEAD, at)

    def read(self, unread: Unread) -> list[Part]:
        if not self.is_inside and (head := self.head(unread, unread.at)):
            unread.take(head.end())
            self.is_inside, self._separator = True, "{"
            return [Part("call", _unescape(head["name"]))]
        if self._add is None:
            return self._open_value(unread)
        if unread.is_plain:
            return self._add(unread.take())
        if unread.next == END:  # a value that broke off must not look whole
            self.is_inside, self._add = False, None
            return self.flush()
        if after := unread.peek(_AFTER_VALUE):
            unread.take(after.start("rest"))
            return self._close_value()
        sample = unread.peek(_SAMPLE, far=True)  # a whole call, as in a file about this format
        return self._add(unread.take(sample.end() if sample else None))

    def flush(self) -> list[Part]:
        held, self._held = "".join(self._held), []
        return [Part("arguments", held)] if held else []

    def _open_value(self, unread: Unread) -> list[Part]:
        """Or else it ends the call."""
        found, separator = unread.peek(_NEXT), self._separator
        if not found or not separator or (found["key"] is None and separator != "{"):
            self.is_inside = False
            return [Part("arguments", {"{": "{}", ",": "}", "": ""}[separator])]
        unread.take(found.end())
        if found["key"] is None:
            self._add, self._separator = _as_it_is, ""
            return []
        is_string = '"string"' in found["type"]
        self._add, self._separator = _as_string if is_string else self._hold, ","
        return [Part("arguments", f"{separator}{json_string(_unescape(found['key']))}:" + '"' * is_string)]

    def _hold(self, text: str) -> list[Part]:
        self._held.append(text)
        return []

    def _close_value(self) -> list[Part]:
        """JSON keeps its spelling, so that the next turn's prompt has the same tokens. What is no JSON is a string."""
        add, text, self._add, self._held = self._add, "".join(self._held), None, []
        if add != self._hold:
            return [Part("arguments", '"' * (add is _as_string))]
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except (ValueError, RecursionError):
            text = json_string(text)
        return [Part("arguments", text)]


def tag(opener: str, name: str, token: Token) -> str:
    """In Lark."""
    return f'{token(opener)} "{name}" {token(SEP)}'


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def _unescape(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


def _as_it_is(text: str) -> list[Part]:
    return [Part("arguments", text)]


def _as_string(text: str) -> list[Part]:
    return [Part("arguments", json_string(text)[1:-1])]


class _Calls:
    """Those of one message, as their results come. Clients may use one id twice."""

    def __init__(self, calls: list[Json]) -> None:
        self._names, self._answered = [call["function"]["name"] for call in calls], 0
        self._places = defaultdict[str, deque[int]](deque)
        for place, call in enumerate(calls):
            self._places[call["id"]].append(place)

    def matched(self, results: list[Json]) -> list[Json]:
        """If any id is unknown they stay as they came, and are taken to be in order."""
        places = [self._place(result.get("tool_call_id")) for result in results]
        if -1 not in places:
            ordered = sorted(zip(places, results, strict=True), key=itemgetter(0))
            results = [result | {"name": self._names[place]} for place, result in ordered]
        return [self._numbered(result) for result in results]

    def _place(self, id: str | None) -> int:
        if not id or not (places := self._places.get(id)):
            return -1
        return places.popleft() if len(places) > 1 else places[0]

    def _numbered(self, result: Json) -> Json:
        place, self._answered = self._answered, self._answered + 1
        if not result.get("name") and place >= len(self._names):
            raise InvalidRequest(
                "This model needs each tool's result to follow its call, or to have a name.", "messages"
            )
        return result | {"tool": result.get("name") or self._names[place], "index": place + 1}
