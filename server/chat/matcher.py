"""Which tokens a grammar allows next, by llguidance. Only a grammar's own process runs this."""

import functools
import json
from types import SimpleNamespace
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from .grammar import TERMINALS, Budget, Grammar, ToolRules
from .tokenizer import Tokenizer

# The library's own limits refuse a schema of some hundred optional properties. Here a deadline does their job.
LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=2_000_000, verbose_errors=False)


class GrammarError(Exception):
    pass


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, specials: list[int], ends: list[int], size: int) -> None:
        """Takes up to a second."""

        class Words(SimpleNamespace):
            def __call__(self, text: Any) -> list[int]:
                return tokenizer.encode_text(str.__str__(text))  # bytes raise, which has llguidance send text

        tokens = [tokenizer.spelling(token) for token in range(size)]
        words = Words(tokens=tokens, special_token_ids=specials, eos_token_id=ends[0], bos_token_id=None)
        self.tokenizer, self.ends = LLTokenizer(TokenizerWrapper(words), eos_token=ends), ends
        self.mask_bytes = -(-size // 32) * 4

    def compile(self, grammar: Grammar) -> tuple[LLMatcher | None, list[str]]:
        """None if it has only a budget. With it come the names of the tools that had to be left free."""
        if not grammar.text:
            return None, []
        try:
            return self._compile(grammar, set()), []
        except GrammarError:
            freed = [tool.name for tool in grammar.tools if tool.free and self._is_faulty(tool)]
            if not freed:
                raise
            return self._compile(grammar, set(freed)), freed

    def _compile(self, grammar: Grammar, freed: set[str]) -> LLMatcher:
        rules = [grammar.text, *(tool.free if tool.name in freed else tool.rules for tool in grammar.tools)]
        compiled = LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark("\n".join(rules)), log_level=0, limits=LIMITS)
        _check(compiled)
        if grammar.begun and not compiled.consume_tokens(self.tokenizer.tokenize_str(grammar.begun)):
            raise GrammarError("the message to be continued does not follow it")
        compiled.compute_bitmask()
        _check(compiled)
        return compiled

    def _is_faulty(self, tool: ToolRules) -> bool:
        alone = f"start: {tool.rules.partition(':')[0]}\n{TERMINALS}\n{tool.rules}"
        return bool(LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(alone), self.tokenizer, limits=LIMITS))


class GrammarMatcher:
    """One request's place in a grammar, and in its budget for thinking."""

    def __init__(self, compiled: LLMatcher | None, vocabulary: Vocabulary, budget: Budget | None) -> None:
        self._compiled, self._vocabulary, self._budget = compiled, vocabulary, budget
        self._matcher, self._tokens = compiled and compiled.deep_copy(), list[int]()
        self._thought = budget.start if budget else None

    def masks_after(self, tokens: list[int], drafts: list[int]) -> bytes:
        """Takes the tokens. Gives the next mask, and then one after each draft for as long as they are allowed.

        A mask has a bit for each token, from the lowest bit of its first byte on.
        """
        matcher = self._matcher
        self._tokens += tokens
        self._thought = thought = self._take(tokens, self._thought)
        masks = [self._mask(thought)]
        if matcher:
            _check(matcher)
        for draft in drafts:
            if draft in self._vocabulary.ends or not _allows(masks[-1], draft):
                break
            masks.append(self._mask(thought := self._take([draft], thought)))
        if self._compiled and matcher and len(masks) > 1 and not matcher.rollback(len(masks) - 1):
            self._matcher = self._compiled.deep_copy()  # a draft that is never drawn must fail nothing
            self._matcher.consume_tokens(self._tokens)
            return masks[0]
        return b"".join(masks)

    def _take(self, tokens: list[int], thought: int | None) -> int | None:
        if self._matcher:
            self._matcher.consume_tokens(tokens)
        return functools.reduce(self._budget.after, tokens, thought) if self._budget else None

    def _mask(self, thought: int | None) -> bytes:
        size, budget = self._vocabulary.mask_bytes, self._budget
        mask = self._matcher.compute_bitmask()[:size] if self._matcher else b"\xff" * size
        if budget and thought is not None and thought >= budget.tokens and _allows(mask, budget.closer):
            return (1 << budget.closer).to_bytes(size, "little")
        return mask


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(json.dumps(matcher.get_error().partition("\n")[0][:300]))
