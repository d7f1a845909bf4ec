"""A request's progress."""

from dataclasses import dataclass, field

from .messages import Logprob, Request
from .pages import Page


@dataclass(eq=False)
class Sequence:
    """There is no prefill or decode phase: each step moves `computed` towards `target`.

    0 ...... computed ...... len(tokens) ...... target
      in the cache, or        known to the       drawn by steps still
      will be by steps sent   host               on the device
    """

    request: Request
    tokens: list[int]  # the prompt, then the output
    arrived: float
    digests: list[bytes]  # of its full pages
    rank: int = 0
    admitted: float | None = None  # for the first time
    computed: int = 0
    in_flight: int = 0
    slot: int | None = None
    nonce: int = 0  # new with each slot
    pages: list[Page] = field(default_factory=list)
    stamped: int = 0  # pages
    cached_tokens: int = 0  # when it was first admitted
    scored: int = 0  # prompt rows sent for scoring; a preemption does not reset it
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    @property
    def target(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cache: the rest are needed for their logits."""
        is_scoring = self.request.score_prompt and self.scored < len(self.request.prompt) - 1
        return self.scored if is_scoring else len(self.tokens) - 1

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def needs_more(self) -> bool:
        return self.generated + self.in_flight < self.request.max_tokens
