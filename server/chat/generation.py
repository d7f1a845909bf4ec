"""One call's choices: the engine requests that make them, and the text that their outputs become."""

import itertools
from dataclasses import dataclass, field
from typing import Literal

from ..engine.messages import Capacity, Logprob, Output, Request
from .caller import Caller
from .errors import GenerationError
from .prompts import Conversation, Prompt, Prompter
from .sampling import Sampling
from .text import Detokenizer, StopStrings

_ids = itertools.count()


@dataclass
class Completion:
    """A choice, or the next piece of one. Choices are numbered through the prompts, `n` to each."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # one for each token, if asked for
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from the prompt's second token on
    finish_reason: Literal["stop", "length"] | None = None
    cached_tokens: int = 0  # of the prompt


def join(pieces: list[Completion]) -> list[Completion]:
    """One piece for each choice that has any, in the order of choices."""
    joined = []
    for index, group in itertools.groupby(sorted(pieces, key=lambda piece: piece.index), lambda piece: piece.index):
        own = list(group)
        joined.append(
            Completion(
                index,
                "".join(piece.text for piece in own),
                [token for piece in own for token in piece.token_ids],
                [logprob for piece in own for logprob in piece.logprobs],
                own[0].prompt_logprobs,
                own[-1].finish_reason,
                own[0].cached_tokens,
            )
        )
    return joined


@dataclass
class _Choice:
    index: int
    detokenizer: Detokenizer
    stops: StopStrings
    generated: int = 0


class Generation:
    def __init__(
        self,
        prompts: list[Prompt],
        sampling: Sampling,
        prompter: Prompter,
        capacity: Capacity,
        caller: Caller | None = None,
    ) -> None:
        """Checks and tokenises everything, so that nothing can be refused later. Slow for long prompts."""
        sampling.check(capacity)
        self.sampling, self.tokenizer = sampling, prompter.tokenizer
        self.prompts = [prompter.encode(prompt, capacity) for prompt in prompts]
        self.prompt_tokens, self.cached_tokens, self.completion_tokens = sum(map(len, self.prompts)), 0, 0
        self.requests: list[Request] = []
        self.unfinished: dict[int, _Choice] = {}  # by request id
        for (prompt, tokens), choice in itertools.product(zip(prompts, self.prompts, strict=True), range(sampling.n)):
            request = sampling.request(next(_ids), tokens, choice, prompter.end_tokens, capacity, caller or Caller())
            detokenizer = Detokenizer(self.tokenizer, starts_text=isinstance(prompt, Conversation))
            self.unfinished[request.id] = _Choice(len(self.requests), detokenizer, StopStrings(sampling.stop_strings))
            self.requests.append(request)

    def add(self, output: Output) -> Completion:
        """Takes the next output of an unfinished request. If a stop string ends it, the caller must abort it."""
        if output.finish == "timeout":
            raise GenerationError("The request waited too long for its turn.", retryable=True)
        if output.finish == "corrupt":
            raise GenerationError("A page of this request's KV cache failed its check. Send it again.", retryable=True)
        if output.finish == "failed" or output.token is None:
            raise GenerationError("The model's logits for this request were not finite.", retryable=False)
        choice = self.unfinished[output.id]
        piece = Completion(choice.index, prompt_logprobs=output.prompt_logprobs or [], finish_reason=output.finish)
        piece.cached_tokens = output.cached_tokens
        if choice.index % self.sampling.n == 0:  # a prompt counts once, however many choices it has
            self.cached_tokens += output.cached_tokens
        if self.sampling.max_tokens == 0:
            piece.finish_reason = "length"
        else:
            choice.generated += 1
            self.completion_tokens += 1
            piece.token_ids, piece.logprobs = [output.token], [output.logprob] if output.logprob else []
            piece.text = "" if output.finish == "stop" else choice.detokenizer.add(output.token)
        if choice.generated > self.sampling.min_tokens:
            piece.text, has_stopped = choice.stops.add(piece.text)
            if has_stopped:
                piece.finish_reason = "stop"
        if piece.finish_reason:
            piece.text += choice.stops.held
            del self.unfinished[output.id]
        return piece
