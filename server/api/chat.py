"""OpenAI's /v1/chat/completions."""

import msgspec

from ..chat.errors import InvalidRequest
from ..chat.fields import parse_fields
from ..chat.generation import Completion
from ..chat.prompts import Conversation
from ..chat.sampling import Alternatives, Count, Sampling
from ..engine.messages import Logprob
from .dialect import Call, Json, Reply, refuse_unsupported


class _ChatFields(msgspec.Struct):
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def read_chat(fields: Json) -> Call:
    return Call([parse_fields(fields, Conversation)], read_chat_sampling(fields), ChatReply)


def read_chat_sampling(fields: Json) -> Sampling:
    refuse_unsupported(fields, response_format=({"type": "text"},), modalities=(["text"],), prompt_logprobs=(False,))
    if fields.get("tool_choice") != "none":
        refuse_unsupported(fields, tools=([],), functions=([],), tool_choice=("auto",))
    own = parse_fields(fields, _ChatFields)
    if own.top_logprobs and not own.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    max_tokens = fields.get("max_tokens") if own.max_completion_tokens is None else own.max_completion_tokens
    logprobs = own.top_logprobs if own.logprobs else None
    return parse_fields(fields | {"max_tokens": max_tokens, "logprobs": logprobs}, Sampling)


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_events(self) -> list[Json]:
        # Clients join repeated strings, so the role is sent once. OpenAI's counts a first chunk's logprobs twice.
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index} | opening]) for index in range(len(self.generation.requests))]

    def choice(self, piece: Completion, *, streamed: bool) -> Json:
        message = {"content": piece.text} if streamed else {"role": "assistant", "content": piece.text}
        return {
            "index": piece.index,
            "delta" if streamed else "message": message,
            "logprobs": None if self.generation.sampling.logprobs is None else self._logprobs(piece.logprobs),
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        """Of the tokens that have text, so that their bytes add up to the message."""
        shown = [item for item in logprobs if self.generation.tokenizer.text_bytes(item.token)]
        content = [
            self._entry(item.token, item.logprob) | {"top_logprobs": [self._entry(*other) for other in item.top]}
            for item in shown
        ]
        return {"content": content}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self.generation.tokenizer.spelling(token)
        return {"token": self._token_text(token), "logprob": logprob, "bytes": list(spelling)}
