"""How a call's completions are written out. A dialect streams either OpenAI's chunks or named events about blocks."""

import hashlib
import itertools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from ..chat.completion import Completion
from ..chat.conversation import Json
from ..chat.generation import Generation
from ..chat.syntax.base import Part
from ..engine.messages import Logprob
from .encoding import encode_events
from .settings import Extras


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class Reply(ABC):
    id_prefix: str

    def __init__(self, generation: Generation, model: str, options: StreamOptions) -> None:
        self.generation, self._options, self._has_begun = generation, options, False
        self._id, self._created, self._model = new_id(self.id_prefix), int(time.time()), model

    def identify(self, nonce: str, created: int) -> None:
        """As its router has, for every replica that the reply may come to."""
        self._id, self._created = self.id_prefix + nonce, created

    def skip(self, pieces: list[Completion]) -> None:
        """Goes past those that other replicas have streamed."""
        for _ in self.stream(pieces):
            pass

    @abstractmethod
    def whole(self, completions: list[Completion]) -> Json:
        """For `encode_json`."""

    @abstractmethod
    def stream(self, pieces: list[Completion]) -> Iterable[bytes]:
        """With no piece, a keep-alive."""

    @abstractmethod
    def end(self) -> Iterable[bytes]: ...


class ChunkReply(Reply):
    whole_object: str
    chunk_object: str

    def __init__(self, extras: Extras, generation: Generation, model: str, options: StreamOptions) -> None:
        super().__init__(generation, model, options)
        self._extras, self._shows_prompt = extras, extras.return_token_ids or extras.return_prompt_token_ids

    @abstractmethod
    def choice(self, piece: Completion, *, streamed: bool) -> Json:
        """Called with each choice's pieces in order."""

    def whole(self, completions: list[Completion]) -> Json:
        choices = (self.choice(completion, streamed=False) for completion in completions)
        return self._chunk(choices, with_usage=True) | {"object": self.whole_object}

    def stream(self, pieces: list[Completion]) -> Iterator[bytes]:
        if not pieces:
            yield b": keep-alive\n\n"
        elif not self._has_begun:  # load tools time the first event, so none goes out ahead of the first token
            self._has_begun = True
            yield from encode_events(self.first_events(pieces[0]))
        yield from encode_events(self._chunk([self.choice(piece, streamed=True)]) for piece in pieces)

    def end(self) -> list[bytes]:
        return [*encode_events(self.last_events()), b"data: [DONE]\n\n"]

    def first_events(self, piece: Completion) -> Iterable[Json]:
        return []

    def last_events(self) -> list[Json]:
        return [self._chunk([], with_usage=True)] if self._options.include_usage else []

    def _chunk(self, choices: Iterable[Json], with_usage: bool = False) -> Json:
        chunk = {
            "id": self._id,
            "created": self._created,
            "model": self._model,
            "object": self.chunk_object,
            "choices": choices,
        }
        return chunk | {"usage": self._usage()} if with_usage or self._options.continuous_usage_stats else chunk

    def _usage(self) -> Json:
        own = self.generation
        return {
            "prompt_tokens": own.prompt_tokens,
            "completion_tokens": own.completion_tokens,
            "total_tokens": own.prompt_tokens + own.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": own.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": own.reasoning_tokens},
        }

    def _prompt_scores(self, piece: Completion) -> Json:
        """In vLLM's shape. A token that is not among the likeliest has no rank."""

        def entry(item: Logprob) -> Json:
            ranked = {token: (logprob, rank) for rank, (token, logprob) in enumerate(item.top, 1)}
            shown = [item.token, *(token for token, _ in item.top[:count])]
            scores = ((token, *ranked.get(token, (item.logprob, None))) for token in shown)
            return {
                str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._token_text(token)}
                for token, logprob, rank in scores
            }

        count = self._extras.prompt_logprobs
        return {} if count is None else {"prompt_logprobs": itertools.chain([None], map(entry, piece.prompt_logprobs))}

    def _token_text(self, token: int) -> str:
        """A token that is only part of a character is written out, as OpenAI does, so that no two look alike."""
        if self._extras.return_tokens_as_token_ids:
            return f"token_id:{token}"
        spelling = self.generation.tokenizer.spelling(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


@dataclass
class Block:
    index: int
    kind: str  # reasoning, text or call
    name: str  # of a call's tool
    id: str
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class BlockReply(Reply):
    """Of one choice, whose parts become blocks that open and close one after another."""

    def __init__(self, generation: Generation, model: str, options: StreamOptions) -> None:
        super().__init__(generation, model, options)
        self._blocks: list[Block] = []
        self._last, self._blank = Completion(0), ""  # the blank is held, as it is no text if only a call follows
        self.shows_reasoning = True

    @abstractmethod
    def body(self) -> Json:
        """As it stands."""

    @abstractmethod
    def events(self, moment: str, block: Block, text: str = "") -> list[Json]:
        """`moment` is open, delta or close."""

    @abstractmethod
    def frame(self, moment: str) -> list[Json]:
        """`moment` is begin, wait or end."""

    def whole(self, completions: list[Completion]) -> Json:
        self._add(completions[0])
        return self.body()

    def stream(self, pieces: list[Completion]) -> Iterator[bytes]:
        opening, self._has_begun = [] if self._has_begun else self.frame("begin"), True
        return self._encode(opening + (self._add(pieces[0]) if pieces else self.frame("wait")))

    def end(self) -> Iterator[bytes]:
        return self._encode(self._close() + self.frame("end"))

    def _encode(self, events: list[Json]) -> Iterator[bytes]:
        return encode_events(events, named=True)

    def _add(self, piece: Completion) -> list[Json]:
        events, blocks = [], self._blocks
        for kind, text in self._shown(piece):
            if kind == "call" or (kind != "arguments" and not (blocks and blocks[-1].kind == kind)):
                events += self._close()
                id = hashlib.blake2b(f"{self._id} {len(blocks)}".encode(), digest_size=16)  # the same on any replica
                blocks.append(Block(len(blocks), kind, text if kind == "call" else "", id.hexdigest()))
                events += self.events("open", blocks[-1])
            if kind != "call":
                blocks[-1].texts.append(text)
                events += self.events("delta", blocks[-1], text)
        self._last = piece
        return events

    def _shown(self, piece: Completion) -> Iterator[Part]:
        for part in piece.parts:
            if part.kind == "text" and not (part.text.strip() or (self._blocks and self._blocks[-1].kind == "text")):
                self._blank += part.text
            elif part.kind != "reasoning" or self.shows_reasoning:
                blank, self._blank = self._blank, ""
                yield Part("text", blank + part.text) if part.kind == "text" else part
        if self._blank and piece.finish_reason in ("stop", "length"):
            yield Part("text", self._blank)

    def _close(self) -> list[Json]:
        return self.events("close", self._blocks[-1]) if self._blocks else []
