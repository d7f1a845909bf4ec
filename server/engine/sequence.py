"""A request's progress."""

from dataclasses import dataclass, field

from .messages import Logprob, Request


@dataclass(eq=False)
class Sequence:
    """There is no prefill or decode phase: each step moves `computed` towards `target`.

    0 ...... computed ...... len(tokens) ...... target
      in the cache, or        known to the       drawn by steps still
      will be by steps sent   host               on the device
    """

    request: Request
    rank: int
    tokens: list[int]  # the prompt, then the output
    arrived: float
    admitted: float | None = None  # for the first time
    computed: int = 0
    in_flight: int = 0
    slot: int | None = None
    pages: list[int] = field(default_factory=list)
    scored: int = 0  # prompt rows sent for scoring; a preemption does not reset it
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    @property
    def target(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def needs_more(self) -> bool:
        return self.generated + self.in_flight < self.request.max_tokens
