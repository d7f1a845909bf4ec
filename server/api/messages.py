"""Reads Anthropic's /v1/messages, as a translation to a chat."""

from typing import Any, Literal

import msgspec

from ..chat.conversation import Json
from ..chat.errors import InvalidRequest
from ..chat.fields import parse_fields
from ..chat.images.picture import Picture
from ..chat.turns import NOT_SERVED, content_of
from . import field_table
from .chat import translated
from .dialect import Call, Dialect
from .messages_reply import MessagesReply

ATTRIBUTION = "x-anthropic-billing-header:"  # it changes between requests, and would defeat the cache


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Choice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Output(msgspec.Struct):
    effort: str | None = None
    format: Json | None = None


class _Context(msgspec.Struct):
    edits: list[Json] | None = None


class _Fields(msgspec.Struct):
    messages: list[_Message]
    system: str | list[Json] = ""
    tools: list[Json] = []
    tool_choice: _Choice = msgspec.field(default_factory=_Choice)
    thinking: Json | None = None
    output_config: _Output = msgspec.field(default_factory=_Output)
    output_format: Json | None = None
    stop_sequences: list[str] | None = None
    context_management: _Context = msgspec.field(default_factory=_Context)


def read_messages(fields: Json) -> Call:
    own = parse_fields(fields, _Fields)
    messages = _chat_messages(_Message("system", own.system), "system")
    for index, message in enumerate(own.messages):
        messages += _chat_messages(message, f"messages[{index}].content")
    skipped = [tool for tool in own.tools if tool.get("type") not in (None, "custom")]
    can_load = not any(str(tool["type"]).startswith("tool_search") for tool in skipped)  # or nothing would find them
    tools = [_function(tool, can_load) for tool in own.tools if tool.get("type") in (None, "custom")]
    choice, format, last = own.tool_choice, own.output_config.format or own.output_format, (messages or [{}])[-1]
    chat = {
        "messages": messages,
        "continue_final_message": last.get("role") == "assistant" and bool(last["content"]) and not last["tool_calls"],
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "tool_choice": {"type": "function", "function": {"name": choice.name}}
        if choice.type == "tool"
        else choice.type,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "thinking": (own.thinking or {"type": "disabled"})
        | _keep_thinking(messages, own.context_management.edits or []),
        "reasoning_effort": own.output_config.effort,
        "response_format": format and {"type": format.get("type"), "json_schema": {"schema": format.get("schema")}},
        "stop": fields.get("stop") if own.stop_sequences is None else own.stop_sequences,
    }
    return translated(fields | chat, MessagesReply, skipped)


def _keep_thinking(messages: list[Json], edits: list[Json]) -> Json:
    """Drops the thoughts that are not to be kept, and gives the setting that keeps the rest."""
    match next((edit.get("keep") for edit in edits if str(edit.get("type")).startswith("clear_thinking")), None):
        case "all" | {"type": "all"}:
            return {"keep": "all"}
        case {"type": "thinking_turns", "value": int(turns)} if turns > 1:
            has_thought = False
            for message in reversed(messages):
                if message["role"] == "user":
                    turns, has_thought = turns - has_thought, False
                elif message.get("reasoning_content"):
                    has_thought, message["reasoning_content"] = True, message["reasoning_content"] * (turns > 0)
            return {"keep": "all"}
        case _:
            return {}


def _function(tool: Json, can_load: bool) -> Json:
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        description = f"{description or ''}\n\nExamples of its arguments: {msgspec.json.encode(examples).decode()}"
    fields = {"name": tool.get("name"), "description": description, "parameters": tool.get("input_schema")}
    fields |= {"strict": tool.get("strict") or None, "defer_loading": (can_load and tool.get("defer_loading")) or None}
    return {name: value for name, value in fields.items() if value is not None}


def _chat_messages(message: _Message, param: str) -> list[Json]:
    """Results of tools become messages of their own, ahead of the rest of their turn."""
    results, own, thoughts, calls = [], [], [], []
    for index, block in enumerate(_blocks(message.content)):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                calls.append({"id": id, "function": {"name": name, "arguments": arguments}})
            case {"type": "tool_result", "tool_use_id": str(id)}:
                blocks = enumerate(_blocks(block.get("content") or ""))
                parts = [_result(each, f"{param}[{index}].content[{at}]") for at, each in blocks]
                if block.get("is_error"):
                    first = parts.pop(0)["text"] if parts[0]["type"] == "text" else ""
                    parts.insert(0, {"type": "text", "text": f"Error: {first}"})
                results.append({"role": "tool", "tool_call_id": id, "content": parts})
            case {"type": str(kind)} if kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
                pass  # Anthropic's own, which only it can read
            case {"type": "image"}:
                own.append(_picture(block, f"{param}[{index}]"))
            case _:
                text = _text(block, f"{param}[{index}]")
                own.append(
                    text.partition("\n")[2] if message.role == "system" and text.startswith(ATTRIBUTION) else text
                )
    turn = {"content": content_of([*filter(None, own)]), "reasoning_content": "".join(thoughts), "tool_calls": calls}
    is_needed = any(turn.values()) or not (results or message.role == "system")
    return results + [{"role": message.role} | turn] * is_needed


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _result(block: Any, param: str) -> Json:
    """What is neither text nor an image is passed on by its kind alone."""
    match block:
        case {"type": "tool_reference", "tool_name": name}:
            return {"type": "tool_reference", "name": name}
        case {"type": "image"}:
            return {"type": "image", "image": _picture(block, param)}
    try:
        return {"type": "text", "text": _text(block, param)}
    except InvalidRequest:
        if isinstance(block, dict) and block.get("type") in ("document", "browser_state"):
            return {"type": "file"}
        raise


def _picture(block: Json, param: str) -> Picture:
    source = block.get("source")
    return Picture(source.get("data", source.get("url")) if isinstance(source, dict) else None, param)


def _text(block: Any, param: str) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        } | {"type": "search_result", "content": content}:
            about = [block.get(name) for name in ("title", "source", "context")]
            return "\n".join(
                [*(each for each in about if isinstance(each, str)), *(_text(each, param) for each in _blocks(content))]
            )
        case _:
            message = f"{param} must be text, an image, thinking, a tool's use or its result. {NOT_SERVED}"
            raise InvalidRequest(message, param)


MESSAGES = Dialect(field_table.MESSAGES, read_messages)
