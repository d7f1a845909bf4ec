"""What a dialect makes of a request's body, and the parts that OpenAI's two share."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from ..chat.errors import InvalidRequest
from ..chat.generation import Completion, Generation
from ..chat.prompts import Prompt
from ..chat.sampling import Sampling

Json = dict[str, Any]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class WorkersOptions(msgspec.Struct, rename="camel"):
    reject_if_busy: bool | None = None


class Delivery(msgspec.Struct):
    """The fields that say who answers and how, and not what."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    options: WorkersOptions = msgspec.field(default_factory=WorkersOptions)


class Reply(ABC):
    """Writes one call's completions, whole or as events."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, model: str, options: StreamOptions) -> None:
        self.generation, self._options = generation, options
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    @abstractmethod
    def choice(self, piece: Completion, *, streamed: bool) -> Json:
        """Called with each choice's pieces in order."""

    def whole(self, completions: list[Completion]) -> Json:
        choices = [self.choice(completion, streamed=False) for completion in completions]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def first_events(self) -> list[Json]:
        return []

    def event(self, piece: Completion) -> Json:
        return self._chunk([self.choice(piece, streamed=True)])

    def last_events(self) -> list[Json]:
        return [self._chunk([], with_usage=True)] if self._options.include_usage else []

    def _chunk(self, choices: list[Json], with_usage: bool = False) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": self._usage()} if with_usage or self._options.continuous_usage_stats else chunk

    def _usage(self) -> Json:
        prompt, completion = self.generation.prompt_tokens, self.generation.completion_tokens
        usage = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return usage | {"prompt_tokens_details": {"cached_tokens": self.generation.cached_tokens}}

    def _token_text(self, token: int) -> str:
        """A token that is only part of a character is written out, as OpenAI does, so that no two look alike."""
        spelling = self.generation.tokenizer.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


@dataclass(frozen=True)
class Call:
    prompts: list[Prompt]
    sampling: Sampling
    reply: Callable[[Generation, str, StreamOptions], Reply]


def read_object(body: bytes) -> Json:
    try:
        fields = msgspec.json.decode(body.decode(json.detect_encoding(body)))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from error
    if not isinstance(fields, dict):
        raise InvalidRequest("The body must be a JSON object.")
    return fields


def refuse_unsupported(fields: Json, **harmless: tuple[Any, ...]) -> None:
    """Refuses, and does not ignore, a field that would change the output unless it has one of its harmless values."""
    for name, values in harmless.items():
        if fields.get(name) not in (None, *values):
            raise InvalidRequest(f"{name} is not supported by this server.", name)
