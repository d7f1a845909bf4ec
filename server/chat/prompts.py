"""Text, token ids or a conversation in; checked token ids out."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from ...checkpoints.folder import config_path, read_config, read_json
from ..engine.messages import MAX_STOP_TOKENS, Capacity
from .errors import ContextOverflow, InvalidRequest
from .sampling import check_tokens
from .template import ChatTemplate
from .tokenizer import TOKENIZER_FILES, ByteTokenizer, load_tokenizer

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


class Part(msgspec.Struct):
    type: str
    text: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Any] | None = None


class Conversation(msgspec.Struct):
    messages: Annotated[list[Message], msgspec.Meta(min_length=1, max_length=100_000)]
    chat_template_kwargs: dict[str, Any] = {}


Prompt = str | list[int] | Conversation


class Prompter:
    """All that a model's folder says about its text."""

    def __init__(self, folder: Path, *, may_lack_tokenizer: bool = False) -> None:
        config = read_json(config_path(folder), optional=True)
        if config:
            read_config(folder)  # of a folder's faults, an unsupported model is the one to report
        is_bare = may_lack_tokenizer and not any((folder / name).exists() for name in TOKENIZER_FILES)
        self.tokenizer = ByteTokenizer() if is_bare else load_tokenizer(folder)
        self._template = ChatTemplate(folder, self.tokenizer, fallback=PLAIN_TEMPLATE if is_bare else None)
        self.has_template = self._template.exists
        # Each file may know an end-of-turn token that the others lack.
        named = self.tokenizer.special_tokens.get(self._template.named_tokens.get("eos_token", ""))
        configs = config, config.get("text_config") or {}, read_json(folder / "generation_config.json", optional=True)
        listed = [self.tokenizer.end_tokens, *(each.get("eos_token_id") for each in configs)]
        ends = [token for item in [named, *listed] for token in (item if isinstance(item, list) else [item])]
        self.end_tokens = {token for token in ends if isinstance(token, int)}
        if len(self.end_tokens) > MAX_STOP_TOKENS // 2:
            raise ValueError(f"{folder} has more than {MAX_STOP_TOKENS // 2} values of eos_token_id")

    def encode(self, prompt: Prompt, capacity: Capacity) -> list[int]:
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
        if isinstance(prompt, Conversation):
            messages = [_for_template(message, index) for index, message in enumerate(prompt.messages)]
            self._check_text(sum(len(message["content"]) for message in messages), capacity, param)
            tokens = self._template.encode(self._template.render(messages, prompt.chat_template_kwargs))
        elif isinstance(prompt, str):
            self._check_text(len(prompt), capacity, param)
            tokens = self.tokenizer.encode(prompt, add_special_tokens=True)
        else:
            tokens = prompt
        if not tokens:
            raise InvalidRequest(f"{param} must not be empty.", param)
        if len(tokens) >= capacity.max_context:
            raise ContextOverflow(capacity.max_context, str(len(tokens)), param)
        check_tokens(tokens, capacity, param)
        return tokens

    def _check_text(self, characters: int, capacity: Capacity, param: str) -> None:
        """Refuses, without tokenising it, a text that cannot fit."""
        if (least := characters // self.tokenizer.longest_token) >= capacity.max_context:
            raise ContextOverflow(capacity.max_context, f"at least {least}", param)


def _for_template(message: Message, index: int) -> dict[str, Any]:
    if message.tool_calls:
        param = f"messages[{index}].tool_calls"
        raise InvalidRequest(f"{param} is not supported by this server.", param)
    content = message.content or ""
    if isinstance(content, list):
        for number, part in enumerate(content):
            if part.type != "text" or part.text is None:
                param = f"messages[{index}].content[{number}]"
                raise InvalidRequest(f'{param} must be {{"type": "text", "text": ...}}: only text is served.', param)
        content = "\n".join(part.text for part in content if part.text)
    # Templates have no branch for the developer role, and print a null field as "None".
    role = "system" if message.role == "developer" else message.role
    fields = {"role": role, "content": content, "name": message.name, "tool_call_id": message.tool_call_id}
    return {name: value for name, value in fields.items() if value is not None}
