"""Writes OpenAI's responses."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ..chat.conversation import Json, arguments_object
from ..chat.generation import Generation
from .custom_tools import input_of
from .reply import Block, BlockReply, StreamOptions


@dataclass(frozen=True)
class Asked:
    echoed: Json  # the request's fields that a response repeats
    tools: dict[str, Json]  # each one's type, name and namespace, by the name that the model knows
    shows_reasoning: bool


class ResponseReply(BlockReply):
    id_prefix = "resp_"

    def __init__(self, asked: Asked, generation: Generation, model: str, options: StreamOptions) -> None:
        super().__init__(generation, model, options)
        self._echoed, self._tools, self.shows_reasoning = asked.echoed, asked.tools, asked.shows_reasoning
        self._numbers = itertools.count()

    def body(self) -> Json:
        own, finish = self.generation, self._last.finish_reason
        usage = {"input_tokens": own.prompt_tokens, "output_tokens": own.completion_tokens}
        cache = {"cached_tokens": own.cached_tokens, "cache_write_tokens": 0}
        usage |= {"total_tokens": sum(usage.values()), "input_tokens_details": cache}
        return self._echoed | {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": {None: "in_progress", "length": "incomplete"}.get(finish, "completed"),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if finish == "length" else None,
            "output": [self._item(block, is_done=True) for block in self._blocks] if finish else [],
            "usage": usage | {"output_tokens_details": {"reasoning_tokens": own.reasoning_tokens}} if finish else None,
        }

    def frame(self, moment: str) -> list[Json]:
        """Codex does not count a comment as a sign of life."""
        body = self.body()
        return [{"type": "response.created" if moment == "begin" else f"response.{body['status']}", "response": body}]

    def events(self, moment: str, block: Block, text: str = "") -> list[Json]:
        item = self._item(block, is_done=moment == "close") if moment != "delta" else {}
        is_whole, place = self._kind(block) != "function", {"output_index": block.index, "item_id": f"item_{block.id}"}
        kind = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}[block.kind]
        place |= (
            {} if block.kind == "call" else {"content_index": 0} | ({"logprobs": []} if block.kind == "text" else {})
        )
        if moment == "delta":
            return [] if is_whole else [{"type": f"response.{kind}.delta", "delta": text} | place]
        stage = "added" if moment == "open" else "done"
        whole = {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}
        parts = [{"type": f"response.content_part.{stage}", "part": _part(block)} | place] * (block.kind != "call")
        if moment == "open":
            return [whole, *parts]
        final = {"arguments": block.text, "name": item.get("name")} if block.kind == "call" else {"text": block.text}
        return [*[{"type": f"response.{kind}.done"} | place | final] * (not is_whole), *parts, whole]

    def _encode(self, events: list[Json]) -> Iterator[bytes]:
        return super()._encode([event | {"sequence_number": next(self._numbers)} for event in events])

    def _kind(self, block: Block) -> str:
        """Of a call's tool. Only a function's arguments are streamed."""
        return self._tools.get(block.name, {}).get("type", "function")

    def _item(self, block: Block, *, is_done: bool) -> Json:
        is_cut = self._last.finish_reason == "length" and block is self._blocks[-1]
        head = {
            "id": f"item_{block.id}",
            "status": "in_progress" if not is_done else "incomplete" if is_cut else "completed",
        }
        if block.kind != "call":
            kind = (
                {"type": "message", "role": "assistant"}
                if block.kind == "text"
                else {"type": "reasoning", "summary": []}
            )
            return head | kind | {"content": [_part(block)] * is_done}
        tool = self._tools.get(block.name, {"name": block.name})
        head |= {"call_id": f"call_{block.id}"} | {name: tool[name] for name in ("name", "namespace") if name in tool}
        if self._kind(block) == "custom":
            return head | {"type": "custom_tool_call", "input": input_of(block.text)}
        if self._kind(block) == "tool_search":
            arguments = arguments_object(block.text or "{}")
            return head | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        return head | {"type": "function_call", "arguments": block.text}


def _part(block: Block) -> Json:
    return {"text": block.text} | (
        {"type": "output_text", "annotations": []} if block.kind == "text" else {"type": "reasoning_text"}
    )
