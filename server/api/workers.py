"""Workers AI's /ai/run: a chat completion in Cloudflare's envelope."""

import functools
from typing import Annotated, Any

import msgspec

from ..chat.completion import Completion
from ..chat.conversation import ContentPart, Conversation, Json, arguments_object
from ..chat.errors import InvalidRequest
from ..chat.fields import parse_fields
from ..chat.images.picture import Picture
from . import field_table
from .chat import read_chat, read_chat_settings
from .chat_reply import ChatReply
from .dialect import Call, Dialect

ENVELOPE = {"success": True, "errors": [], "messages": []}


class _PromptFields(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]
    raw: bool = False  # without the chat template


class ResultReply(ChatReply):
    """Without the envelope, as the queue keeps it."""

    def whole(self, completions: list[Completion]) -> Json:
        """Older clients look for the text and the calls outside the choices."""
        calls = [
            {"name": call.name, "arguments": arguments_object(call.arguments)} for call in completions[0].tool_calls
        ]
        return super().whole(completions) | {"response": completions[0].text, "tool_calls": calls}


class RunReply(ResultReply):
    def whole(self, completions: list[Completion]) -> Json:
        return {"result": super().whole(completions)} | ENVELOPE

    def last_events(self) -> list[Json]:
        # Its clients expect usage unasked. They print both `response` and a delta, so text goes in deltas alone.
        return [self._chunk([], with_usage=True) | {"response": ""}]


def read_workers_chat(fields: Json, reply: type[ChatReply] = ChatReply) -> Call:
    """Here an effort of null means none."""
    return read_chat(
        fields | {"reasoning_effort": "none"} if fields.get("reasoning_effort", "") is None else fields, reply
    )


def read_run(fields: Json, reply: type[ChatReply] = RunReply) -> Call:
    picture = _picture(fields.get("image"))
    if fields.get("messages") is None and fields.get("prompt") is not None:
        own = parse_fields(fields, _PromptFields)
        if own.raw:
            if picture:
                raise picture.refusal("needs the chat template, so raw must be false")
            sampling, extras = read_chat_settings(fields)
            return Call([own.prompt], sampling, functools.partial(reply, extras, set(), ""))
        fields = fields | {"messages": [{"role": "user", "content": own.prompt}]}
    call = read_workers_chat(fields, reply)
    if picture:
        (conversation,) = call.sources
        assert isinstance(conversation, Conversation)
        _attach(picture, conversation)
    return call


def _picture(image: Any) -> Picture | None:
    """Cloudflare's clients send a file as a list of its bytes."""
    if image in (None, *field_table.IF_ANY):
        return None
    try:
        return Picture(bytes(map(int, image)) if isinstance(image, list) else image, "image")
    except (TypeError, ValueError):
        raise InvalidRequest("image must be a list of numbers from 0 to 255, or base64.", "image") from None


def _attach(picture: Picture, conversation: Conversation) -> None:
    """Ahead of the first question, where it stays as the conversation grows."""
    if not (message := next((each for each in conversation.messages if each.role == "user"), None)):
        raise picture.refusal("needs a user's message")
    parts = [ContentPart("text", message.content)] if isinstance(message.content, str) else message.content or []
    message.content = [ContentPart("image", image=picture), *parts]


WORKERS_CHAT = Dialect(field_table.CHAT, read_workers_chat)
RUN, QUEUED_RUN = (
    Dialect(field_table.RUN, functools.partial(read_run, reply=each)) for each in (RunReply, ResultReply)
)
