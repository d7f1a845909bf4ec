"""The affinity that a body gives."""

import re
from typing import Any

import msgspec
from msgspec.structs import astuple

from ..http.session import session_key
from .placement import PROMPT_SLACK, SESSION_SLACK, Affinity

PROMPT_BYTES = 2048  # of a bare prompt, which has no turns to go by
RESPONSE_ID = re.compile("resp_([0-9a-f]{32})")


def _first_few(item: type) -> Any:
    """The type of a list's first items. The decoder holds the GIL, and builds nothing for the items that it skips."""
    return msgspec.defstruct("FirstFew", [(f"item{index}", item | None, None) for index in range(16)], array_like=True)


class _Part(msgspec.Struct):
    text: str | None = None
    image_url: msgspec.Raw = msgspec.Raw()
    source: msgspec.Raw = msgspec.Raw()  # of Anthropic's image


_Parts = _first_few(_Part)


class _Message(msgspec.Struct):
    role: str | None = None
    content: str | _Parts | None = None  # pyright: ignore[reportInvalidTypeForm]


_Messages = _first_few(_Message)


class _Body(msgspec.Struct):
    """The fields that hold a prompt, in every dialect."""

    prompt_cache_key: str | None = None
    previous_response_id: str | None = None
    system: str | _Parts | None = None  # pyright: ignore[reportInvalidTypeForm]
    instructions: str | None = None
    messages: _Messages | None = None  # pyright: ignore[reportInvalidTypeForm]
    input: str | _Messages | None = None  # pyright: ignore[reportInvalidTypeForm]
    prompt: msgspec.Raw = msgspec.Raw()
    image: msgspec.Raw = msgspec.Raw()


def read_affinity(body: bytes) -> Affinity | None:
    try:
        fields = msgspec.json.decode(body, type=_Body)
    except (ValueError, RecursionError):
        return None  # what is wrong with it is for a replica to say
    if key := session_key({}, {"prompt_cache_key": fields.prompt_cache_key}):
        return Affinity.of(key, SESSION_SLACK)
    if found := RESPONSE_ID.fullmatch(fields.previous_response_id or ""):
        return Affinity(bytes.fromhex(found[1]), SESSION_SLACK).shortened()
    turn = _first_turn(fields.messages or fields.input)
    start = b"".join(map(_content, [fields.system, fields.instructions, *turn]))
    start = (start or bytes(memoryview(fields.prompt)[:PROMPT_BYTES])) + _given(fields.image)
    affinity = Affinity.of(start, PROMPT_SLACK)
    return None if not start else affinity.shortened() if fields.input else affinity


def _first_turn(messages: Any) -> list[Any]:
    """All that comes before the first reply: later turns repeat it, and it is more than a shared system prompt."""
    if not isinstance(messages, msgspec.Struct):
        return [messages]
    contents, has_asked = [], False
    for message in filter(None, astuple(messages)):
        if has_asked and message.role not in ("user", "system", "developer"):
            break
        contents.append(message.content)
        has_asked |= message.role == "user"
    return contents


def _content(content: Any) -> bytes:
    """Text and images alone, as clients move their cache markers from one turn to the next."""
    if isinstance(content, msgspec.Struct):
        parts = filter(None, astuple(content))
        return b"".join(_content(part.text) + _given(part.image_url) + _given(part.source) for part in parts)
    return (content or "").encode()


def _given(value: msgspec.Raw) -> bytes:
    return b"" if value == msgspec.Raw(b"null") else bytes(value)
