"""Kimi K3's format, which has no template. A prompt is a row of pieces, each of which is tokenised alone."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ..answers import schema_of
from ..constraints import Constraints, XtmlConstraints
from ..conversation import Conversation, Json, Message
from ..errors import InvalidRequest
from ..fields import decode_json
from ..images.layout import Layout
from ..images.picture import Picture
from ..parameters import Signature
from ..parser import Parser, Start, XtmlParser
from ..syntax.pairs import kind_of
from ..syntax.unread import spell
from ..syntax.xtml import Xtml, escape
from ..template import Markup
from ..text import Detokenizer
from ..thinking import LEVELS, thinking_variables
from ..tokenizer import Tokenizer
from ..turns import Part, declared, parts_of, references_of, text_of, turn_of, unfinished_thought
from .base import ChatFormat, CheckSize

# Markup is one token, and any other text is plain.
XTML_TOKENS = OPEN, CLOSE, SEP, END_OF_MESSAGE = [
    Markup(each) for each in (*map(spell, Xtml.MARKERS), "<|end_of_msg|>")
]
Pieces = Iterator[Part]

# The model was trained on these words.
TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n"
    "```json\n{}\n```"
)
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
MUST_CALL = "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message."
MUST_NOT_CALL = "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message."
RAW_JSON = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"

_ADDED_NAME = re.compile("[A-Za-z_][A-Za-z0-9_-]{0,255}")


class XtmlFormat(ChatFormat):
    def __init__(self, tokenizer: Tokenizer, *, has_medium: bool) -> None:
        self._tokenizer, self._levels = tokenizer, [each for each in LEVELS if has_medium or each != "medium"]
        self.markers = {tokenizer.added_tokens[spell(marker)]: marker for marker in Xtml.MARKERS}
        self.call_tokens, self.end_token = [], tokenizer.added_tokens[END_OF_MESSAGE]

    def encode(self, conversation: Conversation, check: CheckSize, layout: Layout) -> list[int]:
        def encoded(piece: Part) -> list[int]:
            if isinstance(piece, Picture):
                return [layout.processor.placeholder]
            return [self._tokenizer.added_tokens[piece]] if isinstance(piece, Markup) else plain(piece)

        pieces, characters, plain = list[Part](), 0, functools.cache(self._tokenizer.encode_text)
        for some in itertools.batched(filter(None, self.pieces(conversation, layout.blindness)), 4096):
            pieces += some
            check(characters := characters + sum(len(each) for each in some if isinstance(each, str)), len(pieces))
        layout.pictures = [piece for piece in pieces if isinstance(piece, Picture)]
        return [token for piece in pieces for token in encoded(piece)]

    def start(self, conversation: Conversation, last_token: int) -> tuple[Start, str]:
        if not conversation.is_continued:
            return "open" if self._settings(conversation)["thinking"] else "closed", ""
        turn = _turn(conversation.messages[-1], len(conversation.messages) - 1, "")
        begun = "".join(part for part in turn["parts"] if isinstance(part, str))
        return ("continued", begun) if unfinished_thought(turn) is None else ("open", "")

    def parser(self, text: Detokenizer, start: Start, tools: dict[str, Signature]) -> Parser:
        return XtmlParser(text, self.markers, Xtml(tools) if tools else None, start, strips=False)

    def constraints(self, can_end: bool) -> Constraints:
        return XtmlConstraints(Xtml, self.tokens, can_end)

    def pieces(self, conversation: Conversation, blindness: str = "") -> Pieces:
        settings = self._settings(conversation)
        turns = [_turn(message, index, blindness) for index, message in enumerate(conversation.messages)]
        Xtml.prepare(turns, conversation.tools, str)
        first_tools, thinks = _place_tools(turns, conversation.tools), settings["thinking"]
        if settings.get("clear_thinking"):
            asked = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
            turns[:asked] = [turn | {"reasoning_content": ""} for turn in turns[:asked]]
        unfinished = turns.pop() if conversation.is_continued else None

        if first_tools:
            yield from _setting("tool-declare", TOOLS.format(_sorted_json(first_tools, "tools")))
        if thinks and settings["reasoning_effort"]:
            yield from _setting("thinking-effort", EFFORT.format(settings["reasoning_effort"]))
        for turn in turns:
            yield from _message(turn, thinks)
        yield from _demands(conversation)
        if unfinished:
            yield from _begun(unfinished, thinks, unfinished_thought(unfinished))
        elif conversation.add_generation_prompt is not False:
            yield from (*_open("message", role="assistant"), *_open("think" if thinks else "response"))

    def _settings(self, conversation: Conversation) -> Json:
        """`thinking_effort` is the publisher's spelling. If it is null, the prompt names no effort."""
        given = conversation.chat_template_kwargs
        if isinstance(effort := given.get("thinking_effort", True), str):
            conversation = msgspec.structs.replace(
                conversation, chat_template_kwargs=given | {"reasoning_effort": effort}
            )
        return {"thinking": True, "reasoning_effort": effort and "max"} | thinking_variables(conversation, self._levels)


def _turn(message: Message, index: int, blindness: str) -> Json:
    """With the `parts` of its content, which nothing sets apart, and the names of the tools that it `loads`."""
    parts, loads = parts_of(message, index, blindness), references_of(message)
    turn = turn_of(message, joined := text_of(parts), has_thinking=True)
    if (turn["content"] != joined or loads) and all(isinstance(part, str) for part in parts):
        parts = [turn["content"]]
    return turn | {"parts": parts, "loads": loads, "adds": _added_names(message, f"messages[{index}].tools")}


def _added_names(message: Message, param: str) -> list[str]:
    """Moonshot's rules for tools in a message."""
    if message.tools in (None, []):
        return []
    if message.content or not message.added_tools:
        raise InvalidRequest(f"{param} must be a list, in a system message that has no content.", param)
    names = []
    for tool in message.tools:
        match tool:
            case {"type": "function", "function": {"name": str(name)}} if _ADDED_NAME.fullmatch(name):
                names.append(name)
            case _:
                raise InvalidRequest(f"{param} must be functions, with names like {_ADDED_NAME.pattern}.", param)
    return names


def _place_tools(turns: list[Json], tools: list[Json]) -> list[Json]:
    """Gives those that are declared at the start. The others become the `tools` that follow a turn, each once."""
    added = {name for turn in turns for name in turn["adds"]}
    later = added | {tool["function"]["name"] for tool in tools if tool["function"].get("defer_loading")}
    named = {tool["function"]["name"]: tool for tool in declared(tools, loads_tools=False)}
    waiting, loaded = {name: named.pop(name) for name in later & named.keys()}, []
    for turn, following in zip(turns, [*turns[1:], {}], strict=True):
        loaded += [waiting.pop(name) for name in turn["adds"] + turn["loads"] if name in waiting]
        if not turn["role"] == following.get("role") == "tool":  # results stay together
            turn["tools"], loaded = loaded, []
    return list(named.values())


def _demands(conversation: Conversation) -> Pieces:
    """They come last, so that the rest stays cached. There are no words for a named tool: a grammar picks it."""
    if conversation.choice[0] in ("required", "named"):
        yield from _setting("tool-choice", MUST_CALL)
    elif conversation.tool_choice == "none":
        yield from _setting("tool-choice", MUST_NOT_CALL)
    if (format := conversation.response_format) and (schema := schema_of(format)) is not None:
        details = SCHEMA.format(_sorted_json(schema, "response_format")) * (format["type"] == "json_schema")
        yield from _setting("response-format", RAW_JSON.format(format["type"]) + details)


def _message(turn: Json, thinks: bool) -> Pieces:
    if not turn["adds"]:
        yield from _begun(turn, thinks)
        if turn["role"] == "assistant":
            yield from _close("response")
            if calls := turn.get("tool_calls"):
                yield from _element("tools", _calls([call["function"] for call in calls]))
        yield from (*_close("message"), END_OF_MESSAGE)
    if tools := turn.get("tools"):
        yield from _setting("tool-declare", MORE_TOOLS.format(_sorted_json(tools, "tools")))


def _begun(turn: Json, thinks: bool, open_thought: str | None = None) -> Pieces:
    """A message up to the end of its content, or of a thought that is to go on."""
    names = ("tool", "index") if turn["role"] == "tool" else ("name",)
    yield from _open("message", role=turn["role"], **{name: str(turn[name]) for name in names if turn.get(name)})
    if open_thought is not None:
        yield from (*_open("think"), open_thought)
        return
    if turn["role"] == "assistant":
        if thinks:
            thought = turn.get("reasoning_content", "")
            yield from _element("think", [thought] if thought.strip() else [])
        yield from _open("response")
    yield from turn["parts"]


def _calls(functions: list[Json]) -> Pieces:
    for index, function in enumerate(functions, 1):
        yield from _element("call", _arguments(function["arguments"]), tool=function["name"], index=str(index))


def _arguments(arguments: str | Json) -> Pieces:
    """Values keep the spelling that they came in, which is the model's own. What is no object goes in a block."""
    try:
        if isinstance(arguments, dict):
            values = {key: json.dumps(value, ensure_ascii=False) for key, value in arguments.items()}
        else:
            raw = decode_json(arguments.strip() or "{}", dict[str, msgspec.Raw])
            values = {key: bytes(value).decode() for key, value in raw.items()}
    except (TypeError, ValueError, RecursionError) as error:
        if isinstance(arguments, dict):
            raise InvalidRequest(f"A call's arguments cannot be written as JSON: {error}.", "messages") from error
        yield from _element("json", [arguments], type="object")
        return
    for key, value in values.items():
        kind = kind_of(value)
        yield from _element("argument", [json.loads(value) if kind == "string" else value], key=key, type=kind)


def _setting(kind: str, text: str) -> Pieces:
    yield from (*_element("message", [text], role="system", type=kind), END_OF_MESSAGE)


def _element(name: str, body: Iterable[Part], /, **attributes: str) -> Pieces:
    return itertools.chain(_open(name, **attributes), body, _close(name))


def _open(name: str, /, **attributes: str) -> list[str]:
    return [OPEN, name, *(each for key, own in attributes.items() for each in (f" {key}", '="', escape(own), '"')), SEP]


def _close(name: str) -> list[str]:
    return [CLOSE, name, SEP]


def _sorted_json(value: Any, param: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
    except (TypeError, RecursionError) as error:
        raise InvalidRequest(f"{param} cannot be written as JSON: {error}.", param) from error
