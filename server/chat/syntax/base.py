"""What a syntax must do. Its markers are tokens, so text that only spells one is never taken for it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

from ..conversation import Json

# Without these a model may write whitespace for ever. They are patterns.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Part(NamedTuple):
    """A piece of a reply. A `call` holds a tool's whole name, and the `arguments` that follow it are JSON."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


class Syntax(ABC):
    """An instance reads the calls of one reply."""

    OPENERS: ClassVar[tuple[str, ...]]  # the first is what a template that speaks this syntax mentions
    MARKERS: ClassVar[tuple[str, ...]]  # the others
    SPELT_OPENER: ClassVar[str] = ""  # plain text that opens calls too, but only at the start of a reply
    STRIPS_TEXT: ClassVar[bool] = False  # whether its template sets a reply's text apart by newlines

    def __init__(self, schemas: dict[str, Json]) -> None:
        self.schemas = schemas
        self.is_inside, self.completed = False, 0

    @staticmethod
    @abstractmethod
    def prepare(messages: list[Json], tools: list[Json], hide: Callable[[str], str]) -> Json:
        """Rewrites past calls in place as the model wrote them, and gives the template's variables for the tools."""

    @staticmethod
    @abstractmethod
    def grammar(schemas: dict[str, Json], may_repeat: bool, token: Callable[[str], str]) -> str:
        """Lark rules, of which `calls` is the first."""

    @abstractmethod
    def read_marker(self, marker: str) -> list[Part]: ...

    @abstractmethod
    def read_text(self, text: str) -> list[Part]: ...


def json_rule(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}"


def arguments_rule(schema: Json) -> str:
    """A tool that lists its arguments takes no others, unless it says so."""
    is_open = "properties" not in schema and schema.keys() - {"type"}
    return json_rule({"type": "object"} | ({} if is_open else {"additionalProperties": False}) | schema)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
