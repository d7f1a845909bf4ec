"""A conversation's messages and tools as templates want them."""

import itertools
from typing import Any

from .conversation import ContentPart, Json, Message
from .errors import InvalidRequest
from .images.picture import Picture

# What a tool may return that a model without sight or hearing cannot take. The client cannot take it back.
MEDIA = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio", "file": "file"}
MEDIA |= {kind: kind for kind in ("image", "video", "audio")}
NOTE = "[The tool returned {} content, which this model cannot read. Try another way.]"
NOT_SERVED = "Video, audio and files are not served."

Part = str | Picture


def turns_of(messages: list[Message], blindness: str, *, has_thinking: bool, loads_tools: bool) -> list[Json]:
    """A template that `loads_tools` prints them where a result refers to them."""
    turns = []
    for index, message in enumerate(messages):
        if message.added_tools and not message.content:
            continue  # a template declares all tools at its start
        names = references_of(message) if loads_tools else []
        content = content_of(parts_of(message, index, blindness, skips_references=bool(names)))
        turn = turn_of(message, content, has_thinking)
        if names:
            turns.append(turn | {"content": [{"type": "tool_reference", "name": name} for name in names]})
        if turn["content"] or not names:
            turns.append(turn)
    return turns


def _joined(parts: list[Part]) -> list[Part]:
    """Texts that follow each other become one, a line apart."""
    runs = (list(run) for _, run in itertools.groupby(filter(None, parts), lambda part: isinstance(part, str)))
    return [part for run in runs for part in ([text_of(run)] if isinstance(run[0], str) else run)]


def text_of(parts: list[Part]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def typed(part: Part) -> Json:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}


def content_of(parts: list[Part]) -> str | list[Json]:
    """Of a chat's message, or a template's."""
    return [*map(typed, _joined(parts))] if any(isinstance(part, Picture) for part in parts) else text_of(parts)


def _picture(part: ContentPart, param: str) -> Picture:
    source = part.image if part.image_url is None else part.image_url
    source = source.get("url") if isinstance(source, dict) else source
    return source if isinstance(source, Picture) else Picture(source, param)


def references_of(message: Message) -> list[str | None]:
    """The tools that a result loads."""
    parts = message.content if message.role == "tool" and isinstance(message.content, list) else []
    return [part.name for part in parts if part.type == "tool_reference"]


def unfinished_thought(turn: Json) -> str | None:
    """Of a turn that is to be continued, if that is where it stops."""
    if turn["role"] != "assistant":
        return None
    if turn["content"].startswith("<think>"):
        return turn["content"].removeprefix("<think>")
    return None if turn["content"] else turn.get("reasoning_content")


def declared(tools: list[Json], *, loads_tools: bool) -> list[Json]:
    """A template that cannot load a tool later is given it from the start."""
    return tools if loads_tools else [tool | {"function": _undeferred(tool["function"])} for tool in tools]


def _undeferred(function: Json) -> Json:
    return {key: value for key, value in function.items() if key != "defer_loading"}


def parts_of(message: Message, index: int, blindness: str, *, skips_references: bool = False) -> list[Part]:
    """`blindness` says why no image can be read, if none can."""

    def read(part: ContentPart, param: str) -> Part | None:
        match part.type:
            case "text" | "input_text" | "output_text" if part.text is not None:
                return part.text
            case "refusal":
                return part.refusal
            case "tool_reference":
                return None if skips_references else part.name
            case "image" | "image_url" if not blindness or message.role != "tool":
                picture = _picture(part, param)
                if blindness:
                    reason = f"must be text, and not an image: {blindness}, so only text is served"
                    raise InvalidRequest(f"{picture.param} {reason}.", picture.param)
                if message.role == "assistant":
                    raise picture.refusal("is in an assistant's message, which can only have text")
                return picture
            case kind if kind in MEDIA and message.role == "tool":
                return NOTE.format(MEDIA[kind])
            case _:
                raise InvalidRequest(f"{param} must be text or an image. {NOT_SERVED}", param)

    content = message.content or message.refusal or ""
    if isinstance(content, str):
        return [content]
    return [*filter(None, (read(part, f"messages[{index}].content[{at}]") for at, part in enumerate(content)))]


def turn_of(message: Message, content: Any, has_thinking: bool) -> Json:
    """An assistant's content is a text."""
    reasoning = message.reasoning_content or message.reasoning
    is_inline = message.role == "assistant" and content.lstrip().startswith("<think>") and "</think>" in content
    if has_thinking and is_inline and not reasoning:  # as a server without a parser gave it
        reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
    calls = [
        {
            "id": call.id or "",
            "type": "function",
            "function": {"name": call.function.name, "arguments": call.function.arguments or "{}"},
        }
        for call in message.tool_calls or ()
    ]
    # Templates have no branch for the developer role, and print a null field as "None".
    fields = {"role": "system" if message.role == "developer" else message.role, "content": content}
    fields |= {"name": message.name, "tool_call_id": message.tool_call_id}
    fields |= {"reasoning_content": reasoning, "tool_calls": calls or None}
    return {name: value for name, value in fields.items() if value is not None}
