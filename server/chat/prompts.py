"""Text, token ids or a conversation in; checked token ids out, and what reads and constrains the reply."""

import dataclasses
import functools
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from ...checkpoints.folder import config_path, read_config, read_json
from ..engine.kv_cache.prefix import joined_digests
from ..engine.messages import MAX_STOP_TOKENS, Capacity, Image
from ..engine.options import Options
from .answers import answer_of
from .caller import Caller
from .constraints import Constraints
from .conversation import Conversation
from .defaults import NO_DEFAULTS, Defaults, read_defaults
from .errors import ContextOverflow, InvalidRequest
from .formats.base import ChatFormat
from .formats.jinja import TemplateFormat
from .formats.xtml import XTML_TOKENS, XtmlFormat
from .grammar import Grammar
from .grammar_cache import GrammarCache
from .images.config import read_processor
from .images.layout import Layout
from .images.tiles import Placed
from .parameters import Parameters, Signature
from .parser import Parser, Start
from .sampling import Sampling, check_tokens
from .template import ChatTemplate, given_template
from .text import Detokenizer
from .tokenizer import TOKENIZER_FILES, ByteTokenizer, Tokenizer, load_tokenizer

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
MAX_CHARACTERS = 2**26  # of a prompt as its template renders it
MAX_ARGUMENTS = 50_000  # of all the tools together

Source = str | list[int] | Conversation
Files = Mapping[str, bytes] | None  # as a Layout takes them
NO_FILES: Files = MappingProxyType({})


@dataclass(frozen=True)
class Prompt:
    """Checked and encoded. It is quick to pickle, so another process can make it."""

    tokens: "array[int]"
    digests: bytes
    start: Start | None  # None after a bare prompt, whose reply has no parts
    grammar: Grammar | None
    unenforced: list[str]  # strict tools that the grammar leaves free
    tools: dict[str, Signature]  # empty if no call is read
    banned: list[int]
    has_one_call: bool  # at most
    pictures: list[Placed]  # yet to be unpacked. Until they are, it has no digests
    images: tuple[Image, ...] = ()

    def with_tiles(self, tiles: list[list[Image]], scope: bytes, capacity: Capacity) -> Self:
        """Takes what each of its pictures became."""
        images = tuple(
            dataclasses.replace(tile, start=placed.span.start + tile.start)
            for placed, own in zip(self.pictures, tiles, strict=True)
            for tile in own
        )
        digests = joined_digests(scope, self.tokens, capacity.page_size, capacity.lookahead, images)
        return dataclasses.replace(self, digests=digests, pictures=[], images=images)


class Prompter:
    """All that a model's folder says about its prompts."""

    def __init__(
        self,
        folder: Path,
        *,
        may_lack_tokenizer: bool = False,
        source: str | None = None,
        defaults: Defaults = NO_DEFAULTS,
    ) -> None:
        """`source` is of a template, in place of the folder's."""
        self._origin, self.defaults = (folder.absolute(), may_lack_tokenizer, source, defaults), defaults
        config = read_json(config_path(folder), optional=True)
        if config:
            read_config(folder)  # of a folder's faults, an unsupported model is the one to report
        is_bare = may_lack_tokenizer and not any((folder / name).exists() for name in TOKENIZER_FILES)
        self.tokenizer = ByteTokenizer() if is_bare else load_tokenizer(folder)
        template = ChatTemplate(folder, self.tokenizer, fallback=PLAIN_TEMPLATE if is_bare else None, given=source)
        self._format = _format_of(config.get("model_type", ""), self.tokenizer, template)
        if source and isinstance(self._format, XtmlFormat):
            raise ValueError("--chat-template does nothing for this model, whose format is not a template")
        self.has_template = template.exists or isinstance(self._format, XtmlFormat)
        # Each file may know an end-of-turn token that the others lack.
        named = self.tokenizer.special_tokens.get(template.named_tokens.get("eos_token", ""))
        configs = config, config.get("text_config") or {}, read_json(folder / "generation_config.json", optional=True)
        listed = [self.tokenizer.end_tokens, self._format.end_token, *(each.get("eos_token_id") for each in configs)]
        ends = [token for item in [named, *listed] for token in (item if isinstance(item, list) else [item])]
        self.end_tokens = {token for token in ends if isinstance(token, int)}
        if len(self.end_tokens) > MAX_STOP_TOKENS // 2:
            raise ValueError(f"{folder} has more than {MAX_STOP_TOKENS // 2} values of eos_token_id")

        try:
            self._sight = read_processor(folder, config, self.tokenizer)
        except ValueError as error:  # it can still serve text
            self._sight = str(error).replace(f"{folder}/", "")

        self._markers = self._format.markers
        self._tokenizer_folder, self._grammars = "" if is_bare else str(folder.absolute()), dict[int, GrammarCache]()

    @classmethod
    def of(cls, folder: Path, options: Options) -> Self:
        source = options.chat_template and given_template(options.chat_template)
        defaults = read_defaults(folder, options.generation_config, options.override_generation_config)
        return cls(folder, may_lack_tokenizer=options.random_weights, source=source, defaults=defaults)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process reads the folder for itself, once."""
        return _read_once, self._origin

    def grammars(self, vocab: int) -> GrammarCache:
        if vocab not in self._grammars:
            ends = sorted(token for token in self.end_tokens if token < vocab)
            specials = sorted(t for t in {*self.tokenizer.special_tokens.values(), *self._markers, *ends} if t < vocab)
            cache = GrammarCache(model=self._tokenizer_folder, specials=specials, ends=ends, vocab=vocab)
            self._grammars.setdefault(vocab, cache)
        return self._grammars[vocab]

    def prepare(
        self, sources: list[Source], sampling: Sampling, capacity: Capacity, caller: Caller, fetched: Files = NO_FILES
    ) -> list[Prompt]:
        """Checks and tokenises everything, but compiles no grammar and unpacks no picture. Slow for long prompts."""
        sampling.check(capacity)
        can_end, answer = any(token < capacity.vocab for token in self.end_tokens), answer_of(sampling)
        constraints, bare = self._format.constraints(can_end), Constraints(None, {}, can_end)
        of_bare = functools.cache(lambda: bare.grammar(None, "closed", "", answer, sampling))  # they share one
        prompts, scope = [], caller.scope(sampling.cache_salt)
        for source in sources:
            layout = self.layout(capacity, fetched)
            tokens, chat = array("i", self.encode(source, capacity, sampling, layout)), None
            start, begun, tools, banned = None, "", {}, []
            if isinstance(source, Conversation):
                chat, (start, begun) = source, self._format.start(source, tokens[-1])
                if chat.choice[0] != "none":
                    tools = _signatures(chat)
                elif chat.tools:
                    banned = self._format.call_tokens
            grammar, unenforced = constraints.grammar(chat, start, begun, answer, sampling) if start else of_bare()
            start = "continued" if chat and not chat.separate_reasoning else start
            has_one_call = chat is not None and not chat.parallel_tool_calls
            prompt = Prompt(tokens, b"", start, grammar, unenforced, tools, banned, has_one_call, layout.placed)
            prompts.append(prompt if prompt.pictures else prompt.with_tiles([], scope, capacity))
        return prompts

    def layout(self, capacity: Capacity, fetched: Files = NO_FILES) -> Layout:
        """For one prompt's pictures."""
        sight = self._sight if capacity.max_patches else capacity.image_limit
        if not isinstance(sight, str):
            sight = dataclasses.replace(sight, max_patches=capacity.max_patches)
        return Layout(self.tokenizer, sight, fetched)

    def encode(
        self,
        source: Source,
        capacity: Capacity,
        sampling: Sampling = Sampling(),  # noqa: B008
        layout: Layout | None = None,
    ) -> list[int]:
        param, keep = "messages" if isinstance(source, Conversation) else "prompt", sampling.truncate_prompt_tokens
        limit = capacity if keep is None else None
        if isinstance(source, Conversation):
            source.response_format = source.response_format or sampling.response_format  # as ascua.Engine gives it
            tokens = self.tokenize(source, limit, layout)
        elif isinstance(source, str):
            self._check_text(limit, param, len(source))
            tokens = self.tokenizer.encode(source, add_special_tokens=sampling.add_special_tokens)
        else:
            tokens = source
        if keep is not None:
            keep = min(capacity.max_context - 1 if keep < 0 else keep, len(tokens))
            kept = range(keep) if sampling.truncation_side == "right" else range(len(tokens) - keep, len(tokens))
            kept = layout.cut(kept) if layout else kept
            tokens = tokens[kept.start : kept.stop]
        if not tokens:
            raise InvalidRequest(f"{param} must not be empty.", param)
        if len(tokens) >= capacity.max_context:
            raise ContextOverflow.of(capacity.max_context, str(len(tokens)), param)
        check_tokens(tokens, capacity, param)
        return tokens

    def parser(self, prompt: Prompt, sampling: Sampling) -> Parser:
        starts_text = prompt.start not in (None, "continued")
        text = Detokenizer(self.tokenizer, starts_text=starts_text, shows_special=not sampling.skip_special_tokens)
        if prompt.start is None:
            return Parser(text, {}, None, "continued", strips=False)
        return self._format.parser(text, prompt.start, prompt.tools)

    def tokenize(
        self, conversation: Conversation, capacity: Capacity | None = None, layout: Layout | None = None
    ) -> list[int]:
        """With a capacity, what clearly cannot fit is refused early. Without a layout, so are pictures."""
        if conversation.is_continued and (conversation.add_generation_prompt or conversation.messages[-1].tool_calls):
            message = "A message cannot be continued if it has tool calls, or with add_generation_prompt."
            raise InvalidRequest(message, "continue_final_message")
        layout = layout or Layout(self.tokenizer, "this command reads no images", NO_FILES)
        check = functools.partial(self._check_text, capacity, "messages")
        tokens = self._format.encode(conversation, check, layout)
        return layout.expand(self.tokenizer.encode("", add_special_tokens=conversation.add_special_tokens) + tokens)

    def _check_text(self, capacity: Capacity | None, param: str, characters: int, pieces: int = 0) -> None:
        """Refuses, without tokenising it, a text that cannot fit. Each of its `pieces` has a token at least."""
        if capacity and (least := max(pieces, characters // self.tokenizer.longest_token)) >= capacity.max_context:
            raise ContextOverflow.of(capacity.max_context, f"at least {least}", param)
        if characters > MAX_CHARACTERS:
            raise InvalidRequest(f"The text of {param} is over the limit of {MAX_CHARACTERS} characters.", param)


def _format_of(model_type: str, tokenizer: Tokenizer, template: ChatTemplate) -> ChatFormat:
    """The tokenizer decides, since Kimi K3's ranks are K2's and only the names of its added tokens differ."""
    if all(marker in tokenizer.added_tokens for marker in XTML_TOKENS):
        return XtmlFormat(tokenizer, has_medium=model_type == "kimi_k31")
    if model_type in ("kimi_k3", "kimi_k31"):
        template.why_absent = f"This model's tokenizer_config.json lacks its own {', '.join(XTML_TOKENS)}"
    return TemplateFormat(tokenizer, template)


@functools.cache
def _read_once(folder: Path, may_lack_tokenizer: bool, source: str | None, defaults: Defaults) -> Prompter:
    return Prompter(folder, may_lack_tokenizer=may_lack_tokenizer, source=source, defaults=defaults)


def _signatures(conversation: Conversation) -> dict[str, Signature]:
    tools = {name: Parameters(schema).signature() for name, schema in conversation.schemas.items()}
    if sum(len(tool.types.keys() | tool.required) for tool in tools.values()) > MAX_ARGUMENTS:
        raise InvalidRequest(f"tools has over the limit of {MAX_ARGUMENTS} arguments in all.", "tools")
    return tools
