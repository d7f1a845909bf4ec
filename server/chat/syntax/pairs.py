"""A grammar for arguments that come one by one, in the schema's order, with strings raw and all else as JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from llguidance import regex_to_lark

from ..conversation import Json
from ..parameters import Parameters, properties_of, required_of, values_of
from .base import MAX_RULES_BYTES, json_rule, literal

KINDS = ("string", "number", "boolean", "null", "array", "object")
_KINDS_BY_START = {'"': "string", "t": "boolean", "f": "boolean", "n": "null", "[": "array", "{": "object"}

Pair = Callable[[str | None, str, str], str]  # in Lark, from a key (None for any), a kind and the value's rule


def kind_of(text: str) -> str:
    """Of a value in JSON."""
    return _KINDS_BY_START.get(text[0], "number")


def pairs_rule(rule: str, head: str, schema: Json, pair: Pair, *, is_typed: bool) -> str:
    """Lark rules for `head` and then the arguments. A format that `is_typed` gives each value's kind before it."""
    values, forms = _Values(rule, Parameters(schema), is_typed), []

    def either(key: str | None, rules: dict[str, str]) -> str:
        return f"({' | '.join(pair(key, kind, own) for kind, own in rules.items())})"

    for form in values.parameters.branches(schema):
        listed, required = properties_of(form), required_of(form)
        listed = listed | dict.fromkeys(sorted(required - listed.keys()), True)
        pairs = [either(key, own) + "?" * (key not in required) for key, own in values.of_each(listed)]
        if not listed and (others := form.get("additionalProperties", bool(form.keys() & {"patternProperties"}))):
            pairs = [either(None, own) + "*" for _, own in values.of_each({"": others})]
        forms.append(values.counted(" ".join([head, *pairs])))
    if not forms:
        raise ValueError("no arguments can fit it")
    return "\n".join([f"{rule}: {' | '.join(forms)}", *(f"{name}: {body}" for body, name in values.rules.items())])


class _Values:
    """The rules for one tool's values. Each stands once, and has only the definitions that it uses."""

    def __init__(self, prefix: str, parameters: Parameters, is_typed: bool) -> None:
        self._prefix, self.parameters, self._is_typed, self._bytes = prefix, parameters, is_typed, 0
        self.rules: dict[str, str] = {}  # names, by body
        self._choices: dict[str, dict[str, str]] = {}  # by schema

    def of_each(self, schemas: Json) -> Iterator[tuple[str, dict[str, str]]]:
        """A rule for each kind. It leaves out an argument that can have no value."""
        for key, schema in schemas.items():
            if (text := json.dumps(schema)) not in self._choices:
                kinds = defaultdict[str, list[str]](list)
                for kind, choice in (each for branch in self.parameters.branches(schema) for each in self._of(branch)):
                    kinds[kind * self._is_typed].append(self.counted(choice))
                self._choices[text] = {kind: self._named(" | ".join(own)) for kind, own in kinds.items()}
            if self._choices[text]:
                yield key, self._choices[text]

    def counted(self, text: str) -> str:
        self._bytes += len(text)
        if self._bytes > MAX_RULES_BYTES:
            raise ValueError(f"its grammar is over the limit of {MAX_RULES_BYTES // 2**20} MiB")
        return text

    def _of(self, branch: Json) -> list[tuple[str, str]]:
        """Kinds and rules."""
        kind = branch.get("type")
        if values := values_of(branch):
            fitting = [value for value in values if kind is None or isinstance(value, str) == (kind == "string")]
            return [
                (kind_of(_compact(own)), literal(own if isinstance(own, str) else _compact(own))) for own in fitting
            ]
        if self._is_typed and not kind:
            kinds = ["object"] if "properties" in branch else ["array"] if "items" in branch else KINDS
            return [each for kind in kinds for each in self._of(branch | {"type": kind})]
        if kind != "string" and (kind or branch.keys() & {"properties", "items"}):
            rule = self._named(self.counted(json_rule(branch, self.parameters.target_of)))
            return [(kind if kind in KINDS else "number", rule)]
        return [("string", self._of_string(branch))]

    def _of_string(self, branch: Json) -> str:
        least, most = int(branch.get("minLength", 0)), int(branch["maxLength"]) if "maxLength" in branch else ""
        limits = [f"/(?s:.{{{least},{most}}})/"] * bool(least or most != "")
        if pattern := branch.get("pattern"):
            before, after = ("" if anchored else "(?s:.*)" for anchored in (pattern[0] == "^", pattern[-1] == "$"))
            limits.append(f"/{before}(?:{regex_to_lark(pattern.removeprefix('^').removesuffix('$'), '')}){after}/")
        return self._named(" & ".join(limits), is_terminal=True) if len(limits) > 1 else "".join(limits) or "TEXT?"

    def _named(self, body: str, *, is_terminal: bool = False) -> str:
        name = f"{self._prefix}_{len(self.rules)}"
        return self.rules.setdefault(body, name.upper() if is_terminal else name)


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
