"""What a syntax must do. Its markers are tokens, so text that only spells one is never taken for it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

import msgspec
import regex

from ..conversation import Json
from ..parameters import Signature
from ..references import Resolver, resolver, standalone
from .unread import END, END_THINK, Unread

# Without these a model may write whitespace for ever. They are patterns.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

MAX_RULES_BYTES = 2**24  # llguidance shares no definitions between rules, so they may be longer than their schemas

Token = Callable[[str], str]  # a marker as a grammar names it


class Part(NamedTuple):
    """A piece of a reply. A `call` holds a tool's whole name, and the `arguments` that follow it are JSON."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


class Syntax(ABC):
    """An instance reads the calls of one reply. A method that raises Undecided has changed nothing."""

    MARKERS: ClassVar[str]  # the first is what a template that speaks this syntax mentions
    SPELT_OPENER: ClassVar[str] = ""  # plain text that opens calls too, but only at the start of a reply
    STRIPS_TEXT: ClassVar[bool] = False  # whether its template sets a reply's text apart by newlines
    LANDMARKS: ClassVar[regex.Pattern[str]] = regex.compile(f"(?P<thought>{END_THINK})|{END}")  # or where QUOTED begins
    QUOTED: ClassVar[regex.Pattern[str]]  # an argument, in which markers are text, and one character more

    def __init__(self, tools: dict[str, Signature]) -> None:
        self.tools, self.is_inside = tools, False

    @staticmethod
    @abstractmethod
    def prepare(messages: list[Json], tools: list[Json], hide: Callable[[str], str]) -> Json:
        """Rewrites past calls in place as the model wrote them, and gives the template's variables for the tools."""

    @staticmethod
    @abstractmethod
    def calls_rule(may_repeat: bool, token: Token) -> str:
        """Lark rules for `calls`, made of `tool`."""

    @staticmethod
    @abstractmethod
    def tool_rule(rule: str, name: str, schema: Json | None, token: Token) -> str:
        """Lark rules for one `tool`, whose names all begin with `rule`. With no schema its arguments are free."""

    @abstractmethod
    def head(self, unread: Unread, at: int) -> regex.Match[str] | None:
        """The start of a call, if one is there. Any other marker in a thought or an answer is text."""

    def thought_resumes(self, unread: Unread) -> int | None:
        """Models may call without closing their thought, but such calls end the reply. Any others were only drafts."""
        at = unread.at
        while (found := unread.search(self.LANDMARKS, at)) and found[0] != END:
            if found["thought"]:
                return found.start("thought")
            quoted = unread.peek(self.QUOTED, found.start(), far=True)
            at = max(found.end(), quoted.end() - 1 if quoted else 0)
        return None

    @abstractmethod
    def read(self, unread: Unread) -> list[Part]:
        """Takes a little, from where a call begins until it is no longer inside."""

    def flush(self) -> list[Part]:
        """What it holds of a call that the reply left unclosed."""
        return []


def json_rule(schema: Json, target_of: Resolver | None = None, blanks: str | None = None) -> str:
    """`target_of` is that of the whole, if the schema is a part. `blanks` is the pattern of what may part tokens."""
    style = (
        JSON_STYLE if blanks is None else {"whitespace_pattern": blanks} if blanks else {"whitespace_flexible": False}
    )
    return f"%json {json.dumps(standalone(schema, target_of or resolver(schema)) | {'x-guidance': style})}"


def arguments_rule(schema: Json) -> str:
    """A tool that lists its arguments takes no others, unless it says so."""
    is_whole = not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}  # or others are listed elsewhere
    is_open = not is_whole or ("properties" not in schema and schema.keys() - {"type"})
    return json_rule({"type": "object"} | ({} if is_open else {"additionalProperties": False}) | schema)


def json_string(text: str) -> str:
    return msgspec.json.encode(text).decode()


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
