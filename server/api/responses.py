"""Reads OpenAI's /v1/responses as a translation to a chat."""

import functools
from collections.abc import Iterator
from typing import Any

import msgspec

from ..chat.conversation import MAX_NAME, Json
from ..chat.errors import InvalidRequest
from ..chat.fields import parse_fields
from ..chat.images.picture import Picture
from ..chat.turns import NOT_SERVED, Part, content_of, typed
from . import custom_tools, field_table
from .chat import translated
from .dialect import Call, Dialect
from .responses_reply import Asked, ResponseReply

MAX_OFFERS = 16_384  # a tool may be found again and again
SEARCH = "tool_search"  # it has no name but its type
MEDIA = {"input_audio": "audio", "input_video": "video", "input_file": "file"}
# Items about what only OpenAI can run or read, and about its own bookkeeping.
HOSTED = {"web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call", "mcp_list_tools"}
HOSTED |= {"mcp_call", "mcp_approval_request", "mcp_approval_response"}
NOT_STORED = (
    "This server stores no responses, so it cannot look up {}. Start it with --store-responses, or have the client "
    "send the whole conversation in input: set store to false (in Vercel's AI SDK, under providerOptions.openai), "
    "and use no previous_response_id (in OpenAI's Agents SDK, no auto_previous_response_id). Or use "
    "/v1/chat/completions."
)


class _Text(msgspec.Struct):
    format: Json | None = None


class _Fields(msgspec.Struct):
    input: str | list[Json]
    instructions: str = ""
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    text: _Text = msgspec.field(default_factory=_Text)
    max_output_tokens: int | None = None
    include: list[str] = []
    include_reasoning: bool = True


def read_response(fields: Json) -> Call:
    """On a server that stores none."""
    if fields.get("previous_response_id") is not None:
        raise InvalidRequest(NOT_STORED.format("previous_response_id"), "previous_response_id")
    return read_whole(fields, [], {"store": False, "metadata": fields.get("metadata")})


def read_whole(fields: Json, history: list[Json], echoed: Json) -> Call:
    """`history` has the items that come before the request's own."""
    own = parse_fields(fields, _Fields)
    if "message.output_text.logprobs" in own.include:
        raise InvalidRequest("include: message.output_text.logprobs is not supported by this server.", "include")
    items = [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input
    messages = [{"role": "system", "content": own.instructions}] * bool(own.instructions)
    for name, part in ("previous_response_id", history), ("input", items):
        for index, item in enumerate(part):
            if message := _chat_message(item, f"{name}[{index}]"):
                _append(messages, message)
    offered, format = _flattened(own.tools), own.text.format
    found = [tool for item in history + items for tool in _added_tools(item)]
    if len(offered) + len(found) > MAX_OFFERS:
        raise InvalidRequest(f"tools and input offer tools more than the limit of {MAX_OFFERS} times.", "tools")
    added = {str(_full_name(tool)): tool for tool in found}
    for tool in offered:
        added.pop(str(_full_name(tool)), None)
    skipped = [tool for tool in [*offered, *added.values()] if not _is_served(tool)]
    tools = [tool for tool in [*offered, *added.values()] if _is_served(tool)]
    can_load = any(tool["type"] == SEARCH for tool in tools)
    chat = {
        "messages": messages,
        "tools": [{"type": "function", "function": _function(tool, can_load)} for tool in tools],
        "tool_choice": _choice(own.tool_choice),
        "response_format": format and {"type": format.get("type"), "json_schema": {"schema": format.get("schema")}},
        "max_tokens": own.max_output_tokens,
    }
    echoed = echoed | {"tools": [*filter(_is_served, offered)], "tool_choice": own.tool_choice}
    echoed |= {"parallel_tool_calls": fields.get("parallel_tool_calls") is not False}
    asked = Asked(
        {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in echoed.items()},
        {
            str(_full_name(tool)): {key: str(tool[key]) for key in ("type", "name", "namespace") if key in tool}
            for tool in tools
        },
        own.include_reasoning,
    )
    return translated(fields | chat, functools.partial(ResponseReply, asked), skipped)


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.keys() - {"type"} == {"id"} and not item.get("type"))


def _is_served(tool: Json) -> bool:
    return tool.get("type") in ("function", "custom") or (tool.get("type"), tool.get("execution")) == (SEARCH, "client")


def _added_tools(item: Json) -> list[Json]:
    """A search's result says where in the conversation its tools are loaded."""
    match item:
        case {"type": "additional_tools", "tools": list(tools)}:
            return _flattened(tools)
        case {"type": "tool_search_output", "tools": list(tools)}:
            return [tool | {"defer_loading": bool(item.get("call_id"))} for tool in _flattened(tools)]
        case _:
            return []


def _flattened(tools: list[Any]) -> list[Json]:
    def each(tool: Any) -> Iterator[Json]:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(inner)}:
                yield from (own | {"namespace": name} if isinstance(own, dict) else {} for own in inner)
            case _:
                yield tool if isinstance(tool, dict) else {}

    return [own for tool in tools for own in each(tool)]


def _full_name(named: Json) -> Any:
    name = SEARCH if named.get("type") == SEARCH else named.get("name")
    return f"{str(named['namespace'])[:MAX_NAME].rstrip('_')}__{name}" if named.get("namespace") else name


def _function(tool: Json, can_load: bool) -> Json:
    fields = {"name": _full_name(tool), "description": tool.get("description"), "parameters": tool.get("parameters")}
    if tool["type"] == "custom":
        fields = custom_tools.as_function(tool | fields)
    fields |= {"strict": tool.get("strict") or None, "defer_loading": (can_load and tool.get("defer_loading")) or None}
    return {name: value for name, value in fields.items() if value is not None}


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom" | "tool_search"}:
            return {"type": "function", "function": {"name": _full_name(choice)}}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(_choice, tools)]}}
        case _:
            return choice


def _chat_message(item: Json, param: str) -> Json | None:
    match {"type": "message"} | item:
        case {"type": "message", "role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            if not isinstance(content, list):
                return {"role": role, "content": _text(content, f"{param}.content")}
            parts = [_part(part, f"{param}.content[{index}]") for index, part in enumerate(content)]
            return {"role": role, "content": content_of(parts)}
        case {"type": "reasoning"}:
            return {
                "role": "assistant",
                "reasoning_content": _text(item.get("content") or item.get("summary") or "", param),
            }
        case {"type": "function_call", "call_id": str(id), "name": str(), "arguments": str(arguments)}:
            return {
                "role": "assistant",
                "tool_calls": [{"id": id, "function": {"name": _full_name(item), "arguments": arguments}}],
            }
        case {"type": "custom_tool_call", "input": str(text)}:
            arguments = msgspec.json.encode({"input": text}).decode()
            return _chat_message(item | {"type": "function_call", "arguments": arguments}, param)
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(id), "output": output}:
            parts = output if isinstance(output, list) else [output]
            content = [_result(part, f"{param}.output[{index}]") for index, part in enumerate(parts)]
            return {"role": "tool", "tool_call_id": id, "content": content}
        case {"type": "tool_search_call", "call_id": str(), "arguments": arguments}:
            text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            return _chat_message(item | {"type": "function_call", "name": SEARCH, "arguments": text}, param)
        case {"type": "tool_search_output", "call_id": str(id)}:
            found = [{"type": "tool_reference", "name": _full_name(tool)} for tool in _added_tools(item)]
            return {"role": "tool", "tool_call_id": id, "content": found}
        case {"type": str(kind)} if kind in HOSTED or kind in (
            "additional_tools",
            "tool_search_call",
            "tool_search_output",
        ):
            return None
        case _ if is_reference(item):
            raise InvalidRequest(NOT_STORED.format(f"the item_reference at {param}"), param)
        case _:
            raise InvalidRequest(f"{param} must be a whole message, reasoning, a tool's call or its output.", param)


def _append(messages: list[Json], new: Json) -> None:
    """The items of one assistant's turn are one message."""
    last = messages[-1] if messages else {}
    if last.get("role") == new["role"] == "assistant" and ("tool_calls" in new or new.keys() & last.keys() == {"role"}):
        last.setdefault("tool_calls", []).extend(new.pop("tool_calls", ()))
        last.update(new)
    else:
        messages.append(new)


def _result(part: Any, param: str) -> Json:
    """What is neither text nor an image is passed on by its kind alone."""
    match part:
        case {"type": str(kind)} if kind in MEDIA:
            return {"type": MEDIA[kind]}
        case _:
            return typed(_part(part, param))


def _part(part: Any, param: str) -> Part:
    match part:
        case {"type": "input_image"}:
            url = part.get("image_url")
            return Picture(url.get("url") if isinstance(url, dict) else url, param)
        case _:
            return _text(part, param)


def _text(content: Any, param: str) -> str:
    match content:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case list(parts):
            return "\n".join(_text(part, f"{param}[{index}]") for index, part in enumerate(parts))
        case _:
            raise InvalidRequest(f"{param} must be text or an image. {NOT_SERVED}", param)


RESPONSES = Dialect(field_table.RESPONSES, read_response)
