"""Generation in the caller's own process, without HTTP."""

import asyncio
import atexit
import math
import warnings
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from typing import Any

from ..checkpoints.folder import find_model
from .chat.caller import Caller
from .chat.completion import Completion, join
from .chat.conversation import Conversation
from .chat.errors import InvalidRequest
from .chat.fields import parse_fields
from .chat.generation import Generation
from .chat.images.cache import PictureCache
from .chat.images.fetching import Fetcher
from .chat.images.layout import Unfetched
from .chat.prompts import NO_FILES, Files, Prompt, Prompter, Source
from .chat.sampling import Sampling
from .engine.hosts import Hosts
from .engine.messages import Output, Request
from .engine.options import DEFAULT_MODEL, Options
from .engine.process.follower import follow
from .engine.process.startup import start_core

CHAT_SETTINGS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs")
CHAT_SETTINGS += ("continue_final_message",)
OnePrompt = str | Sequence[int] | Sequence[dict[str, Any]]


class Engine:
    """A loaded model. Options are those of `ascua serve`, as in `Engine(weights="int4", kv_dtype="fp8")`.

    Calls from several threads are batched together. On any host of a cluster but the first, making an engine never
    returns: the process runs the leader's steps, and exits when the leader does.
    """

    def __init__(
        self, model: str | PathLike[str] = DEFAULT_MODEL, *, allowed_media_domains: Iterable[str] = (), **options: Any
    ) -> None:
        checked = Options(**options)
        self._fetcher, self._pictures = Fetcher(allowed_media_domains), PictureCache()
        if checked.role != "both":
            raise ValueError("a prefill or decode pool needs `ascua serve`")
        if checked.host_index:
            follow(str(model), checked)
        folder = find_model(str(model), checked.revision, may_be_config=checked.random_weights)
        self._prompter = Prompter.of(folder, checked)
        hosts = Hosts(checked)
        self._core, _ = start_core(str(model), folder, checked, hosts)
        self._core.scheduler.queue_seconds = math.inf  # a long list of prompts waits its turn
        if checked.queue_timeout != Options.queue_timeout:
            warnings.warn("queue_timeout is for servers: an Engine's prompts wait without a limit", stacklevel=2)
        if hosts.count > 1:
            atexit.register(lambda: (self._core.finish(), hosts.dismiss()))
        self._inboxes: dict[int, deque[Output]] = {}  # by request id
        # It alone touches the core, so that Ctrl-C, which lands in the caller's thread, cannot leave half a step.
        self._thread = ThreadPoolExecutor(1, "ascua")

    def generate(self, prompts: OnePrompt | Sequence[OnePrompt], **sampling: Any) -> list[Completion]:
        """`n` completions of each prompt, which is a text, a list of token ids or a list of chat messages."""
        return join(list(self.stream(prompts, **sampling)))

    def stream(self, prompts: OnePrompt | Sequence[OnePrompt], **sampling: Any) -> Generator[Completion]:
        """Like `generate`, a token at a time. Closing the generator ends its requests."""
        chat = {name: sampling.pop(name) for name in CHAT_SETTINGS if name in sampling}
        if unknown := set(sampling) - set(Sampling.__struct_fields__):
            raise TypeError(f"unknown sampling setting {min(unknown)!r}")
        if bias := sampling.get("logit_bias"):
            sampling["logit_bias"] = {str(token): value for token, value in dict(bias).items()}
        defaults = self._prompter.defaults
        settings = defaults.limit(parse_fields(defaults.fill(sampling), Sampling))
        prepared = self._prepare(_read_prompts(prompts, chat), settings)
        prepared = [self._unpacked(each, settings) if each.pictures else each for each in prepared]
        generation = Generation(prepared, settings, self._prompter, self._core.capacity)
        with generation.compiling() as compiled:  # so that a bad schema raises here. A good one stays in the cache
            generation.constrained(compiled)
        return self._run(generation)

    def _prepare(self, sources: list[Source], settings: Sampling, fetched: Files = NO_FILES) -> list[Prompt]:
        try:
            return self._prompter.prepare(sources, settings, self._core.capacity, Caller(), fetched)
        except Unfetched as error:
            pictures = error.pictures
        if len(sources) > 1:  # each has its own limits, as a request has
            return [prompt for source in sources for prompt in self._prepare([source], settings)]
        with ThreadPoolExecutor(1) as thread:  # in a notebook, the caller's has an event loop already
            return self._prepare(sources, settings, thread.submit(asyncio.run, self._fetcher.fetch(pictures)).result())

    def _unpacked(self, prompt: Prompt, settings: Sampling) -> Prompt:
        scope = Caller().scope(settings.cache_salt)
        tiles = [self._pictures.tiles(each, scope).result() for each in prompt.pictures]
        return prompt.with_tiles(tiles, scope, self._core.capacity)

    def _run(self, generation: Generation) -> Generator[Completion]:
        inbox: deque[Output] = deque()
        with generation.compiling() as compiled:
            try:
                self._core.defer(partial(self._submit, generation.constrained(compiled), inbox))
                while generation.unfinished:
                    if not inbox:
                        self._thread.submit(self._step, inbox).result()
                    elif (output := inbox.popleft()).id in generation.unfinished:
                        piece = generation.add(output)
                        piece.prompt_logprobs = list(piece.prompt_logprobs)
                        if piece.finish_reason:
                            self._core.defer(partial(self._end, [output.id]))
                        yield piece
                if self._core.scheduler.limits.has_tiers:
                    self._thread.submit(self._save_last_pages)  # Python waits for it before it exits
            finally:
                self._core.defer(partial(self._end, [request.id for request in generation.requests]))

    def _submit(self, requests: list[Request], inbox: deque[Output]) -> None:
        self._inboxes |= {request.id: inbox for request in requests}
        self._core.scheduler.submit(*requests)

    def _end(self, ids: list[int]) -> None:
        for id in ids:
            self._core.scheduler.end(id)
            self._inboxes.pop(id, None)

    def _save_last_pages(self) -> None:
        self._step(deque())
        self._core.settle()

    def _step(self, inbox: deque[Output]) -> None:
        if not inbox:  # another caller's step may have filled it
            for output in self._core.step():
                self._inboxes.get(output.id, deque()).extend(output.one_by_one())


def _read_prompts(prompts: Any, chat: dict[str, Any]) -> list[Source]:
    is_one = isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], int | dict))
    return [_read_prompt(prompt, chat) for prompt in ([prompts] if is_one else prompts)]


def _read_prompt(prompt: Any, chat: dict[str, Any]) -> Source:
    if chat and (isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))):
        raise InvalidRequest(f"{min(chat)} needs messages, and not a bare prompt.", min(chat))
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list | tuple):
        if all(isinstance(token, int) for token in prompt):
            return list(prompt)
        return parse_fields(chat | {"messages": prompt}, Conversation)
    raise InvalidRequest("A prompt must be a text, a list of token ids or a list of messages.", "prompt")
