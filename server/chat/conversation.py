"""A conversation as every dialect hands it on."""

import functools
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from .errors import InvalidRequest
from .fields import decode_json

Json = dict[str, Any]
MAX_MESSAGES, MAX_TOOLS, MAX_NAME = 100_000, 1024, 1024


class ContentPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    name: str | None = None  # of a tool_reference
    image_url: Any = None
    image: Any = None  # from another dialect, a Picture


class Function(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class PastCall(msgspec.Struct):
    function: Function
    id: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[PastCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tools: Any = None  # that a system message adds
    partial: bool | None = None  # Moonshot's word for continue_final_message
    prefix: bool | None = None  # DeepSeek's

    @property
    def added_tools(self) -> list[Any]:
        return self.tools if self.role in ("system", "developer") and isinstance(self.tools, list) else []


class Conversation(msgspec.Struct, dict=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Json], Meta(max_length=MAX_TOOLS)] = []  # as they came: a template prints their keys in order
    tool_choice: Literal["auto", "none", "required", "any"] | Json = "auto"
    parallel_tool_calls: bool = True
    response_format: Json | None = None  # for a format that tells the model of it
    chat_template_kwargs: Json = {}
    documents: list[Json] | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: bool = False
    continue_final_message: bool = False
    separate_reasoning: bool = True
    # Every spelling of the settings for thinking.
    enable_thinking: bool | None = None
    thinking: bool | Json | None = None
    reasoning: Json | None = None
    reasoning_effort: str | Json | None = None

    def __post_init__(self) -> None:
        """`tools` has those of the messages too, whether or not a dialect has put them there."""
        known = {"", *map(_name_in, self.tools)}
        added = [tool for message in self.messages for tool in message.added_tools if _name_in(tool) not in known]
        self.tools = self.tools + added

    @functools.cached_property
    def schemas(self) -> dict[str, Json]:
        """Of each tool's arguments, by its name."""
        schemas = {}
        for index, tool in enumerate(self.tools):
            function, param = tool.get("function"), f"tools[{index}]"
            if tool.get("type", "function") != "function" or not isinstance(function, dict):
                raise InvalidRequest(f'{param} must be {{"type": "function", "function": ...}}.', param)
            name, schema = function.get("name"), function.get("parameters") or {}
            if not (isinstance(name, str) and name.split() == [name] and isinstance(schema, dict)) or name in schemas:
                raise InvalidRequest(
                    f"{param} needs a name of its own without spaces, and an object as parameters.", param
                )
            if len(name) > MAX_NAME:
                raise InvalidRequest(f"The name of {param} is over the limit of {MAX_NAME} characters.", param)
            schemas[name] = schema
        return schemas

    @functools.cached_property
    def choice(self) -> tuple[str, list[str]]:
        """auto, none, required or named; and the tools that may be called."""
        match self.tool_choice:
            case str(mode):
                mode, names = "required" if mode == "any" else mode, list(self.schemas)
            case {"type": "function", "function": {"name": str(name)}}:
                mode, names = "named", [name]
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)},
            }:
                names = [_name_in(tool) for tool in tools]
            case _:
                raise InvalidRequest(
                    "tool_choice must be auto, none, required, a function or allowed_tools.", "tool_choice"
                )
        if not set(names) <= self.schemas.keys() or (mode == "required" and not names):
            raise InvalidRequest("tool_choice asks for a tool that is not in tools.", "tool_choice")
        return mode if names else "none", names

    @property
    def is_continued(self) -> bool:
        """Whether the reply goes on with the last message."""
        last = self.messages[-1]
        return self.continue_final_message or (last.role == "assistant" and bool(last.partial or last.prefix))


def arguments_object(arguments: str | Json) -> Json:
    """What is no JSON object is kept, in a form that shows it."""
    try:
        return arguments if isinstance(arguments, dict) else decode_json(arguments, Json)
    except (ValueError, RecursionError):
        return {"INVALID_JSON": arguments}


def _name_in(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
        case _:
            return ""
