"""One call's choices: the engine requests that make them, and the text that their outputs become."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..engine.messages import Capacity, Logprobs, Output, Request
from .caller import Caller
from .completion import Collector, Completion, Progress
from .errors import GenerationError, InvalidRequest
from .grammar import Grammar
from .grammar_cache import Compiled
from .parser import Parser
from .prompts import Prompt, Prompter
from .sampling import Sampling
from .syntax.base import Part
from .text import StopStrings

BAN = -1e9
FAILURES = {  # and whether a retry may succeed
    "timeout": ("The request waited too long for its turn.", True),
    "corrupt": ("A page of this request's KV cache failed its check. Send it again.", True),
    "failed": ("The model's logits for this request were not finite.", False),
    "grammar": ("The constraint could not be followed: ", False),
}
_ids = itertools.count()


@dataclass(slots=True)
class _Choice:
    index: int
    parser: Parser
    stops: StopStrings
    has_one_call: bool  # at most
    generated: int = 0
    has_called: bool = False
    scores: Logprobs = field(default_factory=Logprobs)  # of the prompt


class Generation:
    def __init__(
        self,
        prompts: list[Prompt],
        sampling: Sampling,
        prompter: Prompter,
        capacity: Capacity,
        caller: Caller | None = None,
    ) -> None:
        caller = caller or Caller()
        self.sampling, self.tokenizer, self.prompts = sampling, prompter.tokenizer, [each.tokens for each in prompts]
        self.prompt_tokens = sum(map(len, self.prompts))
        self.image_bytes = sum(len(image.pixels) for prompt in prompts for image in prompt.images)
        self.cached_tokens = self.completion_tokens = self.reasoning_tokens = 0
        self.unenforced = {name for prompt in prompts for name in prompt.unenforced}  # strict tools that run free
        self.requests: list[Request] = []
        self.unfinished: dict[int, _Choice] = {}  # by request id
        self._grammars: dict[Grammar, list[int]] = {}  # each with its requests' ids
        self._vocab = capacity.vocab
        self._cache, stops = prompter.grammars(capacity.vocab), sampling.stop_strings
        for prompt in prompts:
            assert not prompt.pictures
            own = {"digests": prompt.digests, "logit_bias": sampling.logit_bias | dict.fromkeys(prompt.banned, BAN)}
            own |= {"images": prompt.images}
            ids = self._grammars.setdefault(prompt.grammar, []) if prompt.grammar else []
            for choice in range(sampling.n):
                request = sampling.request(next(_ids), prompt.tokens, choice, prompter.end_tokens, capacity, caller)
                readers = prompter.parser(prompt, sampling), StopStrings(stops)
                self.unfinished[request.id] = _Choice(len(self.requests), *readers, prompt.has_one_call)
                self.requests.append(dataclasses.replace(request, **own))
                ids.append(request.id)

    @property
    def open_requests(self) -> list[Request]:
        return [request for request in self.requests if request.id in self.unfinished]

    @property
    def is_constrained(self) -> bool:
        return bool(self._grammars)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[dict[Grammar, Future[Compiled]]]:
        """Stay in it until the requests have ended. Once the futures are done, `constrained` gives those to submit."""
        with contextlib.ExitStack() as stack:
            yield {each: stack.enter_context(self._cache.hold(each)) for each in self._grammars}

    def constrained(self, compiled: dict[Grammar, Future[Compiled]]) -> list[Request]:
        """It waits for the futures, and raises if a grammar that is needed cannot be enforced."""
        addresses = {}
        for grammar, future in compiled.items():
            if grammar.is_optional and future.exception():
                self.unenforced |= {tool.name for tool in grammar.tools if tool.free}
            else:
                address, freed = future.result()
                addresses |= dict.fromkeys(self._grammars[grammar], address)
                self.unenforced |= set(freed)
        return [dataclasses.replace(request, grammar=addresses.get(request.id, "")) for request in self.open_requests]

    def replay(self, progress: dict[int, Progress]) -> list[Completion]:
        """Before anything is submitted, takes choices' tokens as if the engine had drawn them. Gives what they show."""
        collector = Collector()
        for index, own in progress.items():
            if index >= len(self.requests) or max(own.tokens, default=0) >= self._vocab:
                raise _misfit("it has a choice or a token that is unknown here")
            request = self.requests[index]
            cached = min(own.cached_tokens, len(request.prompt))
            for count, token in enumerate(own.tokens or [0] * (self.sampling.max_tokens == 0), 1):
                if request.id not in self.unfinished:
                    raise _misfit("it would have ended sooner here")
                finish = "stop" if token in request.stop_tokens else "length" if count == request.max_tokens else None
                collector.add([self.add(Output(request.id, token, finish, cached_tokens=cached))])
            if own.tokens:  # the prompt's scores went with the first
                self.requests[index] = dataclasses.replace(request, output=tuple(own.tokens), score_prompt=False)
        shown = collector.whole()
        if any(piece.checksum(0) != progress[piece.index].checksum for piece in shown):
            raise _misfit("its tokens read differently here")
        return shown

    def add_scores(self, id: int, scores: Logprobs) -> Logprobs:
        """Gives all that its prompt has so far."""
        (own := self.unfinished[id].scores).extend(scores)
        return own

    def add(self, output: Output) -> Completion:
        """Takes the next output of an unfinished request. If that ends it sooner than the engine does, abort it."""
        if output.finish not in (None, "stop", "length") or output.token is None:
            message, retryable = FAILURES[output.finish or "failed"]
            raise GenerationError(message + output.reason, retryable=retryable)
        choice, parts = self.unfinished[output.id], []
        scores = [] if output.prompt_logprobs is None else self.add_scores(output.id, output.prompt_logprobs)
        cached = 0 if choice.generated else output.cached_tokens  # a choice that has moved keeps its first count
        piece = Completion(choice.index, [], [], [], scores, output.finish, cached)
        if choice.index % self.sampling.n == 0:  # a prompt counts once, however many choices it has
            self.cached_tokens += cached
        if self.sampling.max_tokens == 0:
            piece.finish_reason = "length"
        else:
            choice.generated += 1
            self.completion_tokens += 1
            self.reasoning_tokens += choice.parser.is_thinking
            piece.token_ids.append(output.token)
            if output.logprob:
                piece.logprobs.append(output.logprob)
            parts = [] if output.finish == "stop" else choice.parser.add(output.token)
            if output.finish:
                parts += choice.parser.finish(is_cut=output.finish == "length")
        for part in parts:
            if part.text or part.kind == "call":
                self._show(part, choice, piece)
        if piece.finish_reason:
            piece.parts += choice.stops.flush()
            if piece.finish_reason == "stop" and choice.has_called and piece.stop is None:
                piece.finish_reason = "tool_calls"
            del self.unfinished[output.id]
        return piece

    def _show(self, part: Part, choice: _Choice, piece: Completion) -> None:
        """Stop strings are looked for in the text alone."""
        if piece.stop is not None or (piece.finish_reason == "tool_calls"):
            return
        if part.kind == "call" and choice.has_called and choice.has_one_call:
            piece.finish_reason = "tool_calls"
        elif part.kind != "text":
            piece.parts += [*choice.stops.flush(), part]
            choice.has_called |= part.kind == "call"
        elif not self.sampling.stop or choice.generated <= self.sampling.min_tokens:
            piece.parts.append(part)
        else:
            text, piece.stop = choice.stops.add(part.text)
            text += (piece.stop or "") * self.sampling.include_stop_str_in_output
            piece.parts += [Part("text", text)] * bool(text)
            piece.finish_reason = piece.finish_reason if piece.stop is None else "stop"


def _misfit(reason: str) -> InvalidRequest:
    return InvalidRequest(f"The stream cannot be continued: {reason}.")
