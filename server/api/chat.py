"""Reads OpenAI's /v1/chat/completions, to which the other dialects are translated."""

import dataclasses
import functools
from typing import Any

import msgspec

from ..chat.conversation import Conversation, Json
from ..chat.errors import InvalidRequest
from ..chat.fields import parse_fields
from ..chat.sampling import Alternatives, Count, Sampling
from . import custom_tools, field_table
from .chat_reply import ChatReply
from .dialect import Call, Dialect
from .settings import Extras, read_settings


class _Fields(msgspec.Struct):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def read_chat(fields: Json, reply: type[ChatReply] = ChatReply) -> Call:
    conversation, (sampling, extras) = read_conversation(fields), read_chat_settings(fields)
    customs = {tool["custom"].get("name") for tool in fields.get("tools") or () if _is_custom(tool)}
    last = conversation.messages[-1]
    parts = last.content if isinstance(last.content, list) else []
    echoed = last.content if isinstance(last.content, str) else "\n".join(part.text or "" for part in parts)
    echoed = echoed if extras.echo and last.role == "assistant" else ""
    return Call([conversation], sampling, functools.partial(reply, extras, customs, echoed))


def read_conversation(fields: Json) -> Conversation:
    """With OpenAI's custom tools, Cloudflare's flat ones and Moonshot's tools in messages, all as plain functions."""
    messages, tools = fields.get("messages"), fields.get("tools") or []
    if isinstance(messages, list) and isinstance(tools, list):
        tools = [_function(tool) for tool in [*tools, *(each for message in messages for each in _tools_in(message))]]
        messages = [_message(message) for message in messages]
    own = {"messages": messages, "tools": tools, "tool_choice": _choice(fields.get("tool_choice"))}
    conversation = parse_fields(fields | own, Conversation)
    conversation.choice  # noqa: B018 (it checks the tools)
    return conversation


def read_chat_settings(fields: Json) -> tuple[Sampling, Extras]:
    own = parse_fields(fields, _Fields)
    if own.top_logprobs and not own.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    max_tokens = fields.get("max_tokens") if own.max_completion_tokens is None else own.max_completion_tokens
    fields = fields | {"max_tokens": max_tokens, "logprobs": own.top_logprobs if own.logprobs else None}
    match fields:
        case {"thinking": {"budget_tokens": budget}} if fields.get("thinking_token_budget") is None:
            fields["thinking_token_budget"] = budget
    return read_settings(fields | {"add_special_tokens": None})


def translated(fields: Json, reply: Any, skipped: list[Json]) -> Call:
    """A chat that another dialect has made, and will answer."""
    return dataclasses.replace(read_chat(fields), reply=reply, skipped=tuple(str(tool.get("type")) for tool in skipped))


def _is_custom(tool: Any) -> bool:
    return isinstance(tool, dict) and tool.get("type") == "custom" and isinstance(tool.get("custom"), dict)


def _function(tool: Any) -> Any:
    match tool:
        case {"custom": custom} if _is_custom(tool):
            return {"type": "function", "function": custom_tools.as_function(custom)}
        case {"function": dict(function), "defer_loading": defers, **rest}:  # templates look for it in the function
            return rest | {"function": {"defer_loading": defers} | function}
        case {"name": str(), **rest} if "function" not in rest and rest.get("type", "function") == "function":
            return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        case _:
            return tool


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "custom", "custom": {"name": name}}:
            return {"type": "function", "function": {"name": name}}
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return choice | {"allowed_tools": allowed | {"tools": [*map(_choice, tools)]}}
        case _:
            return choice


def _tools_in(message: Any) -> list[Any]:
    match message:
        case {"role": "system" | "developer", "tools": list(tools)}:
            return tools
        case _:
            return []


def _message(message: Any) -> Any:
    match message:
        case {"tool_calls": [_, *_] as calls}:
            return message | {"tool_calls": [*map(_past_call, calls)]}
        case {"function_call": dict(function)}:
            return message | {"tool_calls": [{"function": function}]}
        case _:
            return message


def _past_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": text}}:
            return call | {"function": {"name": name, "arguments": msgspec.json.encode({"input": text}).decode()}}
        case {"name": str()} if "function" not in call:  # as Workers AI gives it
            return call | {"function": call}
        case _:
            return call


CHAT = Dialect(field_table.CHAT, read_chat)
