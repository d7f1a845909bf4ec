"""A request's progress, as far as the host knows it."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from .kv_cache.pages import Page
from .messages import Logprobs, Request


class Stages(NamedTuple):
    """The optional programs of sampling that a request needs."""

    adjust: bool
    top_k: bool
    nucleus: bool
    logprobs: bool
    mask: bool


@dataclass(eq=False)
class Transfer:
    """Pages that a request gets from a connector, or computes for one."""

    next: int  # the first page that no step has moved yet
    end: int
    key: bytes = b""
    block_pages: int = 0  # of an export, as are the next two
    kv_dtype: str = ""
    credit: int = 0  # blocks that may go before more are fetched
    is_tiered: bool = False  # an import of whole pages, from the tiers
    landed: dict[int, int] = field(default_factory=dict)  # an import's staged blocks: their first pages and counts
    awaits_snapshot: bool = False  # it comes last, as a block of no pages that begins where it stands

    @property
    def is_done(self) -> bool:
        return self.next == self.end and not self.awaits_snapshot


@dataclass(slots=True)
class Recurrent:
    """What kv_cache/snapshots.py keeps of a request. Places are counts of pages."""

    folded: int = 0  # the most tokens that its state has once the steps that were sent have run
    is_starting: bool = False  # no step has it yet
    held: Page | None = None  # the snapshot that it starts from, or that it exports
    held_at: int = 0
    taking: Page | None = None
    taking_at: int = 0
    last: bytes = b""  # that it took
    wanted: set[int] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Sequence:
    """The host sends a prompt's tokens until `computed` reaches `length`. From then on the device feeds itself.

    0 ...... computed ...... length ...... length + tokens_in_flight
      in the cache, or        known to      the most that steps still on the device
      will be by steps sent   the host      may add; pages are reserved for it all
    """

    request: Request
    number: int  # in the order of arrival
    arrived: float
    digests: list[bytes]  # of its full pages
    rank: int = 0
    admitted: float | None = None  # for the first time
    is_resumed: bool = False  # admitted again, after a preemption
    has_ended: bool = False
    is_short: bool = False  # it lacked few tokens when it came
    stages: Stages = field(init=False)
    output: array[int] = field(default_factory=lambda: array("i"))
    length: int = field(init=False)  # of the prompt and the output
    longest: int = field(init=False)  # the length at which it ends
    computed: int = 0
    is_decoding: bool = False
    steps_in_flight: int = 0
    tokens_in_flight: int = 0
    rows: int = 0  # that its last step samples

    slot: int | None = None
    pages: list[Page] = field(default_factory=list)
    nonce: int = 0  # new with each slot
    stamped: int = 0  # pages
    states: Recurrent = field(default_factory=Recurrent)
    cached_tokens: int = 0  # when it was first admitted
    incoming: Transfer | None = None  # until it ends, the request holds its slot but computes nothing
    outgoing: Transfer | None = None  # such a request draws no token

    scored: int = 0  # prompt rows sent for scoring; a preemption does not reset it
    prompt_logprobs: Logprobs = field(default_factory=Logprobs)

    masks: bytes | None = None  # for its next token and then for its drafts, end to end
    is_late: bool = False  # it sits steps out until its masks come, so that a slow grammar holds up nobody else

    offered: int = 0  # drafts, after the last step that was read
    first_draft: int = 0
    drafts: list[int] = field(default_factory=list)  # all of them, only in a pipeline
    acceptance: dict[int, tuple[float, float]] = field(default_factory=dict)  # see scheduler/drafts.py

    def __post_init__(self) -> None:
        request = self.request
        self.output.extend(request.output)
        self.length, self.longest = len(request.prompt) + len(self.output), len(request.prompt) + request.max_tokens
        is_adjusted = bool(request.is_penalised or request.logit_bias or request.min_tokens)
        top_k, nucleus = (
            request.temperature > 0 and bool(on) for on in (request.top_k, request.top_p < 1 or request.min_p)
        )
        self.stages = Stages(is_adjusted, top_k, nucleus, request.logprobs is not None, bool(request.grammar))

    def tokens(self, start: int, end: int) -> array[int]:
        """The prompt is never copied whole, as a call's choices share it."""
        prompt = self.request.prompt
        return array("i", prompt[start:end]) + self.output[max(start - len(prompt), 0) : max(end - len(prompt), 0)]

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache: the rest are needed for their logits."""
        is_scoring = self.request.score_prompt and self.scored < len(self.request.prompt) - 1
        return self.scored if is_scoring else self.length - (not self.outgoing)
