"""The format of a checkpoint that has a template. Its source tells what the model can do."""

import re
from typing import Any

import msgspec

from ..constraints import Constraints
from ..conversation import Conversation, Json
from ..errors import InvalidRequest
from ..images.layout import Layout
from ..parameters import Signature
from ..parser import Parser, Start
from ..syntax.base import Syntax
from ..syntax.glm import Glm
from ..syntax.granite import Granite
from ..syntax.kimi import Kimi
from ..syntax.unread import END_THINK, THINK, spell
from ..template import ChatTemplate
from ..text import Detokenizer
from ..thinking import LEVELS, thinking_variables
from ..tokenizer import Tokenizer
from ..turns import declared, turns_of, unfinished_thought
from .base import ChatFormat, CheckSize

SYNTAXES: list[type[Syntax]] = [Kimi, Glm, Granite]
MAX_REFERENCES = 4096  # to tools


class TemplateFormat(ChatFormat):
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._template, added, source = template, tokenizer.added_tokens, template.source

        def speaks(markers: str) -> bool:
            return spell(markers[0]) in source and all(spell(marker) in added for marker in markers)

        self._syntax = next((each for each in SYNTAXES if speaks(each.MARKERS)), None)
        self._thinks, self._loads_tools = speaks(END_THINK + THINK), "tool_reference" in source
        self._levels = [
            each for each in LEVELS if "reasoning_effort" in source and re.search(f"['\"]{each}['\"]", source)
        ]
        markers = (THINK + END_THINK) * self._thinks + (self._syntax.MARKERS if self._syntax else "")
        self.markers = {added[spell(marker)]: marker for marker in markers}
        self._thought_markers = {token: each for token, each in self.markers.items() if each in (THINK, END_THINK)}
        self.call_tokens = [*self.markers.keys() - self._thought_markers.keys()]

    def encode(self, conversation: Conversation, check: CheckSize, layout: Layout) -> list[int]:
        turns = turns_of(
            conversation.messages, layout.blindness, has_thinking=self._thinks, loads_tools=self._loads_tools
        )
        if not turns:
            raise InvalidRequest("messages must have more than tools.", "messages")
        (mode, _), tools = conversation.choice, declared(conversation.tools, loads_tools=self._loads_tools)
        check(_least_length(turns, tools))
        variables = thinking_variables(conversation, self._levels)
        for name in ("documents", "add_generation_prompt"):
            variables |= {} if (value := getattr(conversation, name)) is None else {name: value}
        if self._syntax:
            tools = [] if mode == "none" and self._syntax.SPELT_OPENER else tools  # plain text cannot be banned
            try:
                variables |= self._syntax.prepare(turns, tools, self._template.hide)
            except RecursionError:
                raise InvalidRequest("A tool's parameters are nested too deeply.", "tools") from None
        elif tools or any("tool_calls" in turn for turn in turns):
            raise InvalidRequest("This model takes no tools: Ascua knows no form of calls in its template.", "tools")
        prompt = (self._unfinished if conversation.is_continued else self._template.render)(turns, variables)
        check(self._template.length(prompt))  # tools and arguments count too
        layout.pictures = _in_parts(turns, "image")  # as `prepare` has ordered them
        return self._template.encode(prompt)

    def start(self, conversation: Conversation, last_token: int) -> tuple[Start, str]:
        if conversation.is_continued:
            turn = turns_of(conversation.messages, "", has_thinking=self._thinks, loads_tools=False)[-1]
            if self._thinks and unfinished_thought(turn) is not None:
                return "open", ""
            return "continued", turn["content"] if isinstance(turn["content"], str) else ""
        if self.markers.get(last_token) == THINK:
            return "open", ""
        return "optional" if self._thinks and self.markers.get(last_token) != END_THINK else "closed", ""

    def parser(self, text: Detokenizer, start: Start, tools: dict[str, Signature]) -> Parser:
        calls = self._syntax(tools) if self._syntax and tools else None
        strips = bool(self._syntax and self._syntax.STRIPS_TEXT)
        return Parser(text, self.markers if calls else self._thought_markers, calls, start, strips=strips)

    def constraints(self, can_end: bool) -> Constraints:
        return Constraints(self._syntax, self.tokens, can_end)

    def _unfinished(self, turns: list[Json], variables: Json) -> str:
        if not isinstance(turns[-1]["content"], str):
            raise InvalidRequest("Only a message that is all text can be continued.", "continue_final_message")
        if not self._thinks or (thought := unfinished_thought(turns[-1])) is None:
            return self._template.render_unfinished(turns, variables)
        prompt = self._template.render(turns[:-1], variables | {"thinking": True, "enable_thinking": True})
        return prompt + spell(THINK) * (not prompt.endswith(spell(THINK))) + self._template.hide(thought)


def _in_parts(turns: list[Json], key: str) -> list[Any]:
    return [part[key] for turn in turns if isinstance(turn["content"], list) for part in turn["content"] if key in part]


def _least_length(turns: list[Json], tools: list[Json]) -> int:
    """A tool is printed for each reference to it, after a search through all."""
    contents, names = [*(turn["content"] for turn in turns), *_in_parts(turns, "text")], _in_parts(turns, "name")
    if len(names) > MAX_REFERENCES:
        raise InvalidRequest(f"messages has over the limit of {MAX_REFERENCES} references to tools.", "messages")
    sizes = {tool["function"]["name"]: len(msgspec.json.encode(tool)) // 4 for tool in tools if names}
    return sum(map(len, contents)) + sum(sizes.get(name, 0) for name in names)
