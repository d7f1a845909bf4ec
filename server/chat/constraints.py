"""Puts a reply's thought, calls and answer together in one grammar."""

from dataclasses import dataclass
from typing import ClassVar

from .answers import Answer, check_size
from .conversation import Conversation
from .errors import InvalidRequest
from .grammar import TERMINALS, UNOPENED, Budget, Grammar, ToolRules
from .parser import Start
from .references import check_references
from .sampling import Sampling
from .syntax.base import MAX_RULES_BYTES, Syntax
from .syntax.unread import END_THINK, THINK
from .syntax.xtml import CLOSE, OPEN, tag


@dataclass(frozen=True)
class Constraints:
    """Of one model."""

    syntax: type[Syntax] | None
    markers: dict[str, int]  # their tokens
    can_end: bool
    THOUGHT: ClassVar[tuple[str, str]] = THINK, END_THINK  # the tokens that begin to open and to close one

    def grammar(
        self, chat: Conversation | None, start: Start, begun: str, answer: Answer | None, sampling: Sampling
    ) -> tuple[Grammar | None, list[str]]:
        """None if the reply is free. With it come the strict tools that must run free."""
        mode, names = chat.choice if chat and self.syntax else ("none", [])
        must_call, budget = mode in ("required", "named"), self._budget(start, sampling)
        is_restricted = must_call or (chat is not None and mode == "auto" and len(names) < len(chat.schemas))
        is_needed, answer = bool(answer or is_restricted), None if must_call else answer
        if obstacle := self._obstacle(sampling):
            if is_needed:
                raise obstacle
            return budget and Grammar("", "thinking", budget=budget), _strict(chat, names)
        enforced = names if is_restricted else _strict(chat, names)
        is_wanted, tools, freed = is_needed or self._needs_rules(chat, budget), [], []
        if chat and mode != "none" and (enforced or is_wanted):
            tools, freed = self._tools(chat, enforced, must_call)
        if not is_wanted and len(freed) == len(enforced):
            return budget and Grammar("", "thinking", budget=budget), freed
        rules = [self._start(start, bool(tools)), f"body: {self._body(answer, bool(tools), must_call)}", TERMINALS]
        rules += [f"answer: {answer.rule}"] if answer else []
        if chat and self.syntax and tools:
            rules.append(self.syntax.calls_rule(chat.parallel_tool_calls and mode != "named", self._token))
            rules.append(f"tool: {' | '.join(f't{number}' for number in range(len(tools)))}")
        param, begun = (answer.param, begun) if answer else ("tools", "")
        return Grammar("\n".join(rules), param, tuple(tools), begun, budget, is_optional=not is_needed), freed

    def _obstacle(self, sampling: Sampling) -> InvalidRequest | None:
        if not self.can_end:
            return InvalidRequest("This model has no end token, so its output cannot be constrained.")
        if sampling.ignore_eos or sampling.min_tokens:
            message = "A constrained reply ends where it must: leave out ignore_eos and min_tokens."
            return InvalidRequest(message, "ignore_eos")
        return None

    def _budget(self, start: Start, sampling: Sampling) -> Budget | None:
        """None if it cannot be reached in time to matter, as Claude Code's cannot. That spares every step a mask."""
        tokens, most = sampling.thinking_token_budget, sampling.max_tokens
        if (
            tokens < 0
            or start not in ("open", "optional")
            or not self.can_end
            or (most is not None and tokens + 1 >= most)
        ):
            return None
        caller = self.markers[self.syntax.MARKERS[0]] if self.syntax else -1
        opener, closer = (self.markers[marker] for marker in self.THOUGHT)
        return Budget(tokens, 0 if start == "open" else UNOPENED, opener, closer, caller)

    def _needs_rules(self, chat: Conversation | None, budget: Budget | None) -> bool:
        """For what single tokens can do, they are forced or banned instead."""
        return False

    def _start(self, start: Start, has_calls: bool) -> str:
        if start not in ("open", "optional"):
            return "start: body"
        thought = f"TEXT? ({self._token(END_THINK)} body{' | calls' * has_calls})"
        return f"start: {thought}" if start == "open" else f"start: SPACE? {self._token(THINK)} {thought} | body"

    def _body(self, answer: Answer | None, has_calls: bool, must_call: bool) -> str:
        if not answer:
            if must_call or not (self.syntax and (opener := self.syntax.SPELT_OPENER)):
                return "SPACE? calls" if must_call else "TEXT? calls?"
            return f"PROSE? calls?\nPROSE: TEXT & ~/\\s*{opener}(?s:.*)/"  # or a call could pass for text
        lead = "SPACE?" if answer.is_json else '"\\n"?' * bool(self.syntax and self.syntax.STRIPS_TEXT)
        return f"{lead} answer{' | SPACE? calls' * has_calls}"

    def _tools(self, chat: Conversation, enforced: list[str], must_call: bool) -> tuple[list[ToolRules], list[str]]:
        assert self.syntax
        tools, freed, room = [], [], MAX_RULES_BYTES
        for number, name in enumerate(dict.fromkeys(chat.choice[1])):
            free = self.syntax.tool_rule(f"t{number}", name, None, self._token)
            tools.append(ToolRules(name, free))
            if name in enforced:
                try:
                    rules = self._rules(f"t{number}", name, chat, room)
                    tools[-1], room = ToolRules(name, rules, "" if must_call else free), room - len(rules)
                except InvalidRequest:
                    if must_call:
                        raise
                    freed.append(name)
        return tools, freed

    def _rules(self, rule: str, name: str, chat: Conversation, room: int) -> str:
        assert self.syntax
        check_size(schema := chat.schemas[name], "tools")
        check_references(schema, "tools")
        try:
            rules = self.syntax.tool_rule(rule, name, schema, self._token)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise InvalidRequest(f"A schema in tools cannot be enforced: in {name}, {error}.", "tools") from error
        if len(rules) > room:
            raise InvalidRequest(f"The grammar of tools is over the limit of {MAX_RULES_BYTES // 2**20} MiB.", "tools")
        return rules

    def _token(self, marker: str) -> str:
        return f"<[{self.markers[marker]}]>"


class XtmlConstraints(Constraints):
    """Kimi K3's tags share their markers. So it takes rules to finish a tag that a budget began, or to forbid calls."""

    THOUGHT = OPEN, CLOSE

    def _needs_rules(self, chat: Conversation | None, budget: Budget | None) -> bool:
        return bool(budget or (chat and chat.tools and chat.choice[0] == "none"))

    def _start(self, start: Start, has_calls: bool) -> str:
        thought = f"TEXT? {tag(CLOSE, 'think', self._token)} {tag(OPEN, 'response', self._token)}"
        return f"start: {thought * (start == 'open')} body {tag(CLOSE, 'message', self._token)}"

    def _body(self, answer: Answer | None, has_calls: bool, must_call: bool) -> str:
        end = tag(CLOSE, "response", self._token)
        if not answer:
            return f"SPACE? {end} calls" if must_call else f"TEXT? {end}{' calls?' * has_calls}"
        return f"{'SPACE?' * answer.is_json} answer {end}{f' | SPACE? {end} calls' * has_calls}"


def _strict(chat: Conversation | None, names: list[str]) -> list[str]:
    strict = {
        tool["function"]["name"] for tool in (chat.tools if chat else ()) if tool["function"].get("strict") is True
    }
    return [name for name in names if name in strict]
