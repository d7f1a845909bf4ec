"""Renders a conversation with the checkpoint's own template, so that no message can forge a turn."""

import functools
import itertools
import json
import os
import re
import secrets
from collections.abc import Collection, Iterable
from datetime import datetime
from operator import itemgetter
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...checkpoints.folder import read_json
from .errors import InvalidRequest
from .tokenizer import Tokenizer

Message = dict[str, Any]


class Markup(str):
    """Text whose tokens are meant as tokens."""


class ChatTemplate:
    why_absent = "This model has no chat template"

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, fallback: str | None = None, given: str | None = None
    ) -> None:
        """The source that is `given` replaces the folder's."""
        self._tokenizer = tokenizer
        config = read_json(folder / "tokenizer_config.json", optional=True)
        named = read_json(folder / "special_tokens_map.json", optional=True) | config
        tokens = {name: token for name, token in named.items() if name.endswith("_token")}
        tokens = {name: token.get("content") if isinstance(token, dict) else token for name, token in tokens.items()}
        self.named_tokens = {name: token for name, token in tokens.items() if isinstance(token, str)}
        source, origin = (given, "--chat-template") if given else _find(folder, {"chat_template": fallback} | config)
        self.source, self._template = source or "", None if source is None else _compile(source, str(origin))

        # Special-token text in a message gets a mark after its first character, which hides it until it is encoded.
        # Tags such as </tool_response> count too, though tokenizers do not call them special.
        tags = {text for text in tokenizer.added_tokens if text.startswith("<") and text in self.source}
        specials = {*tokenizer.special_tokens, *tags}
        starts = (f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(specials).items())
        self._special, self._special_start = (
            re.compile(each or "(?!)") for each in (f"({_any_of(specials)})" * bool(specials), "|".join(starts))
        )
        self._mark = str(secrets.randbits(128))  # digits survive whatever a template does to a string
        rests = "|".join(re.escape(tag[1:]) for tag in tags - tokenizer.special_tokens.keys())
        self._hidden_tag = re.compile(f"{self._mark}(?={rests})") if rests else None

    @property
    def exists(self) -> bool:
        return self._template is not None

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """The prompt, to be given to `encode`."""
        if self._template is None:
            raise InvalidRequest(f"{self.why_absent}, so it takes a prompt and not messages.", "messages")
        try:
            given = {"add_generation_prompt": True} | self.hide(variables) | {"messages": self.hide(messages)}
            return self._template.render(given | self.named_tokens)
        except Exception as error:  # a template is a program, and may fail in any way on input it did not expect
            raise InvalidRequest(f"The model's chat template refused these messages: {error}", "messages") from error

    def render_unfinished(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Up to the end of the last message's content, with any blanks that the template would strip from there."""
        *earlier, last = messages
        end, variables = str(secrets.randbits(128)), variables | {"add_generation_prompt": False}
        prompt, found, _ = self.render(
            [*earlier, last | {"content": Markup(self.hide(last["content"]) + end)}], variables
        ).partition(end)
        if not found:
            raise InvalidRequest("The model's chat template leaves out the message to be continued.", "messages")
        return prompt

    def length(self, prompt: str) -> int:
        return len(prompt) - prompt.count(self._mark) * len(self._mark)

    def encode(self, prompt: str) -> list[int]:
        if self._mark not in prompt:
            return self._tokenizer.encode(prompt)
        tokens = []
        for index, piece in enumerate(self._special.split(prompt)):
            if index % 2:
                tokens.append(self._tokenizer.added_tokens[piece])
            else:
                for part in self._cut_tags(piece):
                    tokens += self._tokenizer.encode(part.replace(self._mark, ""), plain=True)
        return tokens

    def _cut_tags(self, piece: str) -> list[str]:
        """A tokenizer finds a tag even in plain text, unless its halves come apart."""
        return self._hidden_tag.split(piece) if self._hidden_tag else [piece]

    def hide(self, value: Any) -> Any:
        if isinstance(value, Markup):
            return str(value)
        if isinstance(value, str):
            return self._special_start.sub(rf"\g<0>{self._mark}", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        return value


def _by_first(texts: Iterable[str]) -> dict[str, list[str]]:
    """The rests of those that are not empty, by their first character."""
    return {
        first: [text[1:] for text in own]
        for first, own in itertools.groupby(sorted(filter(None, texts)), itemgetter(0))
    }


def _any_of(texts: Collection[str]) -> str:
    """A pattern for the longest. As a trie, since hundreds of alternatives would each be tried at every `<`."""
    common = os.path.commonprefix(list(texts))  # noqa: RUF071 (they are no paths)
    rests = [text[len(common) :] for text in texts]
    branches = [re.escape(first) + _any_of(own) for first, own in _by_first(rests).items()]
    return re.escape(common) + (f"(?:{'|'.join(branches)}){'?' * ('' in rests)}" if branches else "")


class _GenerationTag(jinja2.ext.Extension):
    """It marks the assistant's text for training, and adds nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def given_template(text: str) -> str:
    """The source that --chat-template names. As in vLLM, it is a file or the template itself."""
    if "{{" in text or "{%" in text:
        return text
    try:
        source = _read(Path(text).expanduser())
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not text in UTF-8")
        raise ValueError(f"--chat-template must be a file of Jinja, and {text} cannot be read: {reason}") from error
    if "messages" not in source:
        raise ValueError(f"--chat-template {text} is no chat template: it never reads `messages`")
    return source


def _read(path: Path) -> str:
    raw = path.read_bytes()
    return raw.decode(json.detect_encoding(raw))


def _find(folder: Path, config: dict[str, Any]) -> tuple[str | None, Path]:
    path = folder / "chat_template.jinja"
    if path.exists():
        source = _read(path)
    elif (path := folder / "chat_template.json").exists():  # a processor's
        source = read_json(path).get("chat_template")
    else:
        path, source = folder / "tokenizer_config.json", config.get("chat_template")
    if isinstance(source, list):
        source = {item["name"]: item["template"] for item in source}
    if isinstance(source, dict):
        source = source.get("default")
    return source, path


def _compile(source: str, origin: str) -> jinja2.Template:
    # These settings and helpers are what transformers gives a template.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    helpers = {"raise_exception": _raise, "strftime_now": lambda format: datetime.now().strftime(format)}
    try:
        return environment.from_string(source, globals=helpers)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"{origin}: the chat template is broken at its line {error.lineno}: {error.message}"
        ) from error


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
