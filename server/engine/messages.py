"""All that crosses into and out of the engine: token ids, images, settings and counts."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

MAX_TOP_LOGPROBS = 20
MAX_BIASED_TOKENS = 1024
MAX_STOP_TOKENS = 64
MAX_DRAFTS = 31
FALLBACKS = ("none_offered", "unreachable", "refused", "timeout", "damaged")  # why a decode pool prefilled by itself
CANCELLED = "cancelled"  # a transfer whose request has ended
NO_TOWER = "this model does not read images"
TIER_FAULTS = ("damaged", "full", "failed", "timeout", "dropped")

# timeout: never left the queue. failed: the logits were not finite. corrupt: a page's tag was not as expected.
# grammar: it could not be followed.
Finish = Literal["stop", "length", "timeout", "failed", "corrupt", "grammar"]


@dataclass(frozen=True)
class Image:
    """What one run of placeholders in a prompt stands for. Where a model cuts pictures into tiles, a tile."""

    digest: bytes  # of its pixels and size
    start: int  # the position of its first placeholder
    tokens: int  # how many there are, one after another
    height: int
    width: int
    pixels: bytes = field(repr=False)  # rows of uint8 RGB, resized and padded as the model's publisher does


class Origin(NamedTuple):
    """Names a request to a prefill pool, for its log and its traces."""

    request_id: str = ""
    traceparent: str = ""


@dataclass(frozen=True, kw_only=True)
class Request:
    """One sequence to generate. Whoever makes it has checked it against the engine's Capacity."""

    id: int
    prompt: Sequence[int]  # best an array("i"), which is quick to copy, and which the collector need not walk
    images: tuple[Image, ...] = ()  # in the prompt's order
    output: tuple[int, ...] = ()  # the start of its reply, drawn elsewhere. It counts in the next two
    max_tokens: int
    min_tokens: int = 0
    stop_tokens: tuple[int, ...] = ()
    seed: int = 0  # 64 bits
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside each token; None reports nothing
    score_prompt: bool = False
    grammar: str = ""  # the socket of the process that makes its masks
    scope: bytes = b""  # only requests with the same one share pages
    digests: bytes = b""  # of the prompt's pages, end to end, if the caller has spared the engine the hashing
    session: bytes = b""
    is_queued: bool = False  # from the durable queue: it gives way to every live request
    prefill: str = ""  # where a prefill pool listens for transfers
    origin: Origin | None = None  # if it has one

    @property
    def is_penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class Logprob:
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this position, best first


@dataclass
class Logprobs:
    """Packed: as objects, many thousands would take seconds to send, and long to collect."""

    width: int = 1  # of each: the token itself, and the likeliest
    data: bytearray = field(default_factory=bytearray)  # pairs of an int32 and a float32

    def append(self, item: Logprob) -> None:
        self.width = 1 + len(item.top)
        self.data += struct.pack("if" * self.width, item.token, item.logprob, *itertools.chain(*item.top))

    def extend(self, other: "Logprobs") -> None:
        if other:
            self.width = other.width
            self.data += other.data

    def __len__(self) -> int:
        return len(self.data) // (8 * self.width)

    def __iter__(self) -> Iterator[Logprob]:
        for token, logprob, *top in struct.iter_unpack("if" * self.width, self.data):
            yield Logprob(token, logprob, list(zip(top[::2], top[1::2], strict=True)))

    @property
    def are_finite(self) -> bool:
        return all(map(math.isfinite, memoryview(self.data).cast("f")[1 :: 2 * self.width]))


class Output(NamedTuple):
    """A request's next token, its end, or both. A tuple, so that no names cross the wire with each token."""

    id: int
    token: int | None = None
    finish: Finish | None = None
    logprob: Logprob | None = None
    # These three come with the first token.
    prompt_logprobs: Logprobs | None = None  # from the prompt's second token on
    queued_seconds: float | None = None
    cached_tokens: int = 0
    reason: str = ""  # why a grammar could not be followed
    before: Sequence[int] = ()  # tokens of the same step that precede this one, and of which there is no more to say

    def one_by_one(self) -> list["Output"]:
        return [*(Output(self.id, token) for token in self.before), self._replace(before=())] if self.before else [self]


@dataclass(frozen=True)
class Capacity:
    vocab: int
    max_context: int
    max_running: int
    pages: int
    page_size: int
    ranks: int = 1
    role: str = "both"
    transfer_port: int = 0
    lookahead: int = 0  # as in Limits
    max_patches: int = 0  # of one Image, with its padding. 0 if images are not served
    image_limit: str = NO_TOWER  # why that is 0, or less than the publisher's limit; else ""
    mesh: str = ""  # as --mesh spells it


@dataclass
class TierStats:
    is_up: bool = True
    capacity_bytes: int = 0  # 0 for a shared store
    used_bytes: int = 0
    loaded_tokens: int = 0
    saved_tokens: int = 0
    loaded_snapshots: int = 0
    saved_snapshots: int = 0
    faults: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TIER_FAULTS, 0))


@dataclass
class RankStats:
    """One dp rank's part of Stats."""

    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


class StepTime(NamedTuple):
    seconds: float
    tokens: int  # on all ranks
    has_prompts: bool


class Prefilled(NamedTuple):
    """A prompt that a prefill pool is done with."""

    origin: Origin
    rank: int
    tokens: int
    cached_tokens: int
    queued_seconds: float
    seconds: float
    failure: str  # "" if its pages have all gone over, or CANCELLED


@dataclass
class Stats:
    running: int = 0
    waiting: int = 0
    used_pages: int = 0
    queued_running: int = 0  # `running` and `waiting` are live requests alone
    busy: float = 0
    live_busy: float = 0
    open_exports: int = 0
    ranks: list[RankStats] = field(default_factory=list)
    # Totals since start-up.
    prompt_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0
    encoded_images: int = 0
    tag_mismatches: int = 0
    transferred_tokens: int = 0
    fallbacks: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FALLBACKS, 0))
    tiers: dict[str, TierStats] = field(default_factory=dict)
    draft_tokens: int = 0  # that were verified
    accepted_runs: list[int] = field(
        default_factory=list
    )  # how often a step accepted 0, 1, 2, ... of a request's drafts
    compilations: int = 0  # after warm-up


class EngineDied(RuntimeError):
    pass
