"""One streamed reply, and when each of its tokens came."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np


class _Details(msgspec.Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Failure(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Reply:
    """Times are `time.perf_counter`'s."""

    sent: float
    ended: float = 0.0
    failure: Failure | None = None
    asked_tokens: int = 0
    _usage: _Usage = field(default_factory=_Usage)
    _events: list[tuple[float, str, int | None]] = field(default_factory=list)  # when, the text, and the tokens so far
    _shows_reasoning: bool = False
    _is_finished: bool = False

    def add(self, data: bytes, now: float) -> None:
        """Takes one server-sent event."""
        if data == b"[DONE]":
            self._is_finished = True
            return
        try:
            event = _decode(data)
        except ValueError as error:
            raise Failure(f"an event is not an OpenAI chunk: {error}") from error
        if event.error:
            raise Failure(f"the stream ended in an error: {error_message(data)}")
        self._usage = event.usage or self._usage
        for choice in event.choices or ():
            delta = choice.delta or _Delta(choice.text)
            reasoning = delta.reasoning_content or delta.reasoning or ""
            self._events.append((now, reasoning + (delta.content or ""), event.usage and event.usage.completion_tokens))
            self._shows_reasoning |= bool(reasoning)
            self._is_finished |= bool(choice.finish_reason)

    def check(self) -> None:
        """Once the stream has ended."""
        if not self._is_finished:
            raise Failure("the stream ended before the reply did")
        if not self.prompt_tokens:
            raise Failure("the stream has no usage, so its tokens cannot be counted")

    @property
    def text(self) -> str:
        return "".join(text for _, text, _ in self._events)

    @property
    def prompt_tokens(self) -> int:
        return self._usage.prompt_tokens or 0

    @property
    def output_tokens(self) -> int:
        return self._usage.completion_tokens or 0

    @property
    def cached_tokens(self) -> int | None:
        """None if the server does not say."""
        return (self._usage.prompt_tokens_details or _Details()).cached_tokens

    def arrivals(self) -> tuple[np.ndarray, np.ndarray]:
        """The moments at which tokens came, and how many had come by each. Events that were read together are one."""
        so_far = dict(self._counted() or self._estimated())
        counts, firsts = np.unique(list(so_far.values()), return_index=True)
        return np.array(list(so_far))[firsts], counts.astype(int)

    def _counted(self) -> list[tuple[float, int]]:
        """Empty unless every event with text also has a running count."""
        counted = [(now, count) for now, _, count in self._events if count]
        is_whole = counted and counted[-1][1] == self.output_tokens
        return counted if is_whole and all(count for _, text, count in self._events if text) else []

    def _estimated(self) -> list[tuple[float, int]]:
        """An event with text has a token, and the rest of those in the usage are shared out by length of text."""
        shown = [(now, len(text)) for now, text, _ in self._events if text]
        if not shown:
            return []
        hidden = 0 if self._shows_reasoning else (self._usage.completion_tokens_details or _Details()).reasoning_tokens
        times, lengths = zip(*shown, strict=True)
        spare = self.output_tokens - (hidden or 0) - len(shown)
        counts = np.arange(1, len(shown) + 1) + np.rint(spare * np.cumsum(lengths) / sum(lengths))
        return list(zip(times, np.maximum.accumulate(counts.clip(1)).tolist(), strict=True))


def error_message(body: bytes) -> str:
    try:
        fields = msgspec.json.decode(body)
    except ValueError:
        fields = None
    match fields:
        case {"error": {"message": str(text)} | str(text)} | {"message": str(text)} | {"detail": str(text)}:
            return " ".join(text.split())
        case _:
            return " ".join(body.decode(errors="replace").split())
