"""The routes that count and convert tokens. They have vLLM's shapes, and Anthropic's."""

import msgspec

from ..chat.conversation import Conversation, Json
from ..chat.errors import InvalidRequest
from ..chat.fields import parse_fields
from ..chat.prompts import MAX_CHARACTERS
from ..chat.sampling import check_tokens
from ..http.errors import resolve_name
from .chat import read_conversation
from .dialect import Delivery
from .field_table import DETOKENIZE, MESSAGES, TOKENIZE, Fields
from .intake import Served
from .messages import read_messages


class _Options(msgspec.Struct):
    add_special_tokens: bool = True  # to a prompt
    return_token_strs: bool = False


class _Text(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]


def tokenize(body: bytes, served: Served) -> bytes:
    fields, tokenizer = _read(body, TOKENIZE, served), served.prompter.tokenizer
    options = parse_fields(fields, _Options)
    if fields.get("messages") is None:
        tokens = tokenizer.encode(parse_fields(fields, _Text).prompt, add_special_tokens=options.add_special_tokens)
    else:
        tokens = _tokens_of(read_conversation(fields), served)
    reply = {"tokens": tokens, "count": len(tokens), "max_model_len": served.capacity.max_context}
    if options.return_token_strs:
        texts = {token: tokenizer.spelling(token).decode(errors="backslashreplace") for token in set(tokens)}
        reply["token_strs"] = [texts[token] for token in tokens]
    return msgspec.json.encode(reply)


def detokenize(body: bytes, served: Served) -> bytes:
    tokens = parse_fields(_read(body, DETOKENIZE, served), _Tokens).tokens
    check_tokens(tokens, served.capacity, "tokens")
    if sum(map(len, map(served.prompter.tokenizer.spelling, tokens))) > MAX_CHARACTERS:
        raise InvalidRequest(f"The text of tokens is over the limit of {MAX_CHARACTERS} bytes.", "tokens")
    return msgspec.json.encode({"prompt": served.prompter.tokenizer.decode(tokens)})


def count_tokens(body: bytes, served: Served) -> bytes:
    (conversation,) = read_messages(_read(body, MESSAGES, served)).sources
    assert isinstance(conversation, Conversation)
    return msgspec.json.encode({"input_tokens": len(_tokens_of(conversation, served))})


def _tokens_of(conversation: Conversation, served: Served) -> list[int]:
    """Whether or not they would fit."""
    return served.prompter.tokenize(conversation, layout=served.prompter.layout(served.capacity, served.fetched))


def _read(body: bytes, table: Fields, served: Served) -> Json:
    fields = table.read(body)
    resolve_name(served.names, parse_fields(fields, Delivery).model)
    return fields
