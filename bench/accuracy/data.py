"""Reads a user's file into the passages that a model is to predict."""

import itertools
import string
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...server.chat.conversation import Conversation
from ...server.chat.fields import parse_fields
from ...server.chat.prompts import Prompter
from ..support.files import read_json_lines, read_text

SHAPES = 'it needs "text", "messages", "prompt" and "completion", or "question" and "answer"'


class Passage(NamedTuple):
    given: list[int]  # prefilled
    scored: list[int]  # decoded, one to a step


@dataclass(frozen=True)
class Example:
    passage: Passage  # the true one
    answer: str | None = None
    wrong: tuple[tuple[Passage, str], ...] = ()  # a question's other choices; without any, the model writes a reply


def read_examples(path: Path, prompter: Prompter, context: int, limit: int | None) -> list[Example]:
    """A file is JSONL if its name says so, and otherwise one text."""
    is_jsonl = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    reader = _Reader(prompter, context)
    found = read_json_lines(path, reader.record) if is_jsonl else reader.windows(read_text(path))
    if examples := list(itertools.islice(found, limit)):
        return examples
    raise ValueError(f"{path} has nothing to predict")


@dataclass(frozen=True)
class _Reader:
    prompter: Prompter
    context: int

    def windows(self, text: str) -> Iterator[Example]:
        """The second half of each is scored, so that every prediction has some context."""
        start, tokens = self.prompter.tokenizer.encode("", add_special_tokens=True), self._plain(text)
        size = max(2, self.context - len(start))
        for window in (tokens[at : at + size] for at in range(0, len(tokens) - 1, size)):
            yield Example(Passage(start + window[: len(window) // 2], window[len(window) // 2 :]))

    def record(self, record: Any) -> Iterator[Example]:
        match record:
            case {"messages": [*earlier, {"role": "assistant", "content": str(reply)}]}:
                yield Example(self._reply(record | {"messages": earlier}, reply))
            case {"messages": _}:
                raise ValueError("the last message must be the assistant's, with a text as its content")
            case {"question": str(question), "answer": answer} | {"prompt": str(question), "answer": answer}:
                yield self._question(question, answer, record.get("choices"))
            case {"prompt": str(prompt), "completion": str(completion)}:
                yield Example(self._continuation(prompt, completion))
            case {"text": str(text)}:
                yield from self.windows(text)
            case _:
                raise ValueError(SHAPES)

    def _question(self, question: str, answer: Any, choices: Any) -> Example:
        if isinstance(answer, bool) or not isinstance(answer, str | int | float):
            raise ValueError('"answer" must be a text or a number')
        answer = int(answer) if isinstance(answer, float) and answer.is_integer() else answer
        bare = f"Question: {question}\nAnswer:"
        if not str(answer).strip():
            raise ValueError('"answer" is empty')
        if choices is None:
            if not self.prompter.has_template:
                return Example(self._continuation(bare, f" {answer}"), str(answer))
            return Example(self._reply({"messages": [{"role": "user", "content": question}]}, str(answer)), str(answer))
        if not (isinstance(choices, list) and len(choices) > 1 and all(type(each) in (str, int) for each in choices)):
            raise ValueError('"choices" must be a list of at least two texts')
        texts = [str(choice) for choice in choices]
        wrong = [(self._continuation(bare, f" {text}"), text) for text in texts]
        return Example(*wrong.pop(_right_choice(answer, texts)), tuple(wrong))

    def _reply(self, fields: dict[str, Any], reply: str) -> Passage:
        return _passage(self.prompter.tokenize(parse_fields(fields, Conversation)), self._plain(reply))

    def _continuation(self, prompt: str, completion: str) -> Passage:
        given = self.prompter.tokenizer.encode(prompt, add_special_tokens=True, plain=True)
        return _passage(given, self._plain(completion))

    def _plain(self, text: str) -> list[int]:
        return self.prompter.tokenizer.encode(text, plain=True)


def _passage(given: list[int], scored: list[int]) -> Passage:
    if not (given and scored):
        raise ValueError("its prompt or its reply is empty")
    return Passage(given, scored)


def _right_choice(answer: str | float, choices: list[str]) -> int:
    """A place from 0, a choice itself, or a choice's letter."""
    letters = list(string.ascii_uppercase[: len(choices)])
    if isinstance(answer, int) and 0 <= answer < len(choices):
        if str(answer) in choices and choices[answer] != str(answer):
            raise ValueError(f'"answer" is {answer}, both a choice and the place of another; give a text or a letter')
        return answer
    for names in (choices, letters):
        if str(answer) in names:
            return names.index(str(answer))
    raise ValueError(f'"answer" is {answer!r}, but must be one of the choices, its letter, or its place from 0')
