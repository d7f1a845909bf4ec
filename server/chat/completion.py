"""A reply, or a piece of one, as every dialect gets it."""

import itertools
import zlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Literal

from ..engine.messages import Logprob, Logprobs
from .syntax.base import Part


@dataclass(frozen=True)
class ToolCall:
    name: str | None  # None in a piece that goes on with the last one's call
    arguments: str  # JSON, unless the reply was cut short or the model erred


@dataclass
class Completion:
    """Choices are numbered through the prompts, `n` to each."""

    index: int
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] | Logprobs = field(default_factory=list)  # one for each token, if asked for
    prompt_logprobs: list[Logprob] | Logprobs = field(default_factory=list)  # from the prompt's second token on
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    cached_tokens: int = 0  # of the prompt
    stop: str | None = None  # the stop string that ended it

    @property
    def text(self) -> str:
        return "".join([text for kind, text in self.parts if kind == "text"])

    @property
    def reasoning(self) -> str:
        return "".join([text for kind, text in self.parts if kind == "reasoning"])

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls = []
        for kind, text in self.parts:
            if kind == "call":
                calls.append(ToolCall(text, ""))
            elif kind == "arguments":
                last = calls.pop() if calls else ToolCall(None, "")
                calls.append(ToolCall(last.name, last.arguments + text))
        return calls

    def checksum(self, before: int) -> int:
        """Of what a choice has shown up to here, however that was cut into pieces."""
        for _, text in self.parts:
            before = zlib.crc32(text.encode(errors="surrogatepass"), before)
        return zlib.crc32(self.finish_reason.encode(), before) if self.finish_reason else before


@dataclass
class Progress:
    """How far one choice had come on other replicas."""

    cached_tokens: int
    tokens: list[int] = field(default_factory=list)
    checksum: int = 0


class Collector:
    """Joins a whole reply's pieces as they come, so that little is left to do at its end."""

    def __init__(self) -> None:
        self._joined: list[Completion] = []
        self._fresh: list[Completion] = []
        self._logprobs = defaultdict[int, Logprobs](Logprobs)  # by choice

    def add(self, pieces: list[Completion]) -> None:
        for piece in pieces:
            for logprob in piece.logprobs:
                self._logprobs[piece.index].append(logprob)
            piece.logprobs = []
        self._fresh += pieces
        if len(self._fresh) > 4096:
            self._joined, self._fresh = self._joined + join(self._fresh), []

    def whole(self) -> list[Completion]:
        return [replace(each, logprobs=self._logprobs[each.index]) for each in join(self._joined + self._fresh)]


def merge(parts: list[Part]) -> list[Part]:
    if len(parts) < 2:
        return parts
    merged = []
    for kind, group in itertools.groupby(parts, attrgetter("kind")):
        own = list(group)
        merged += own if kind == "call" else [Part(own[0].kind, "".join([part.text for part in own]))]
    return merged


def join(pieces: list[Completion]) -> list[Completion]:
    """One piece for each choice that has any, in the order of choices."""
    if len(pieces) == 1 and len(pieces[0].parts) < 2:  # as it mostly is in a stream
        return pieces
    joined = []
    for index, group in itertools.groupby(sorted(pieces, key=attrgetter("index")), attrgetter("index")):
        own = list(group)
        joined.append(
            Completion(
                index,
                merge([part for piece in own for part in piece.parts]),
                [token for piece in own for token in piece.token_ids],
                [logprob for piece in own for logprob in piece.logprobs],
                own[0].prompt_logprobs,
                own[-1].finish_reason,
                own[0].cached_tokens,
                own[-1].stop,
            )
        )
    return joined
