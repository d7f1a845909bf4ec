"""Reads the flags of `ascua serve` or `ascua router` as vLLM and SGLang would: from the line, and from --config."""

import argparse
import difflib
import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from .command import Repeated
from .config_file import read_config_file
from .foreign import Outcome, Refused, Table, Unneeded
from .values import truth

log = logging.getLogger(__name__)

FLAG = re.compile(r"(--?[a-zA-Z][\w.+-]*)(?:=(.*))?", re.DOTALL)
ALL = 2**30  # of the values that follow a flag
SGLANG_PORT = 30000


class Given(NamedTuple):
    name: str
    values: list[str]
    is_exact: bool  # as after `=` or in a file. Otherwise the last of them may be the model


class Row(NamedTuple):
    takes: int  # values
    outcomes: dict[str, Outcome]  # by value


def own_words(parser: argparse.ArgumentParser, table: Table, words: list[str]) -> tuple[list[str], list[str]]:
    """The file's and the line's, in Ascua's flags. The file's have become the parser's defaults."""
    bare, line = _split(words)
    path = next((each.values[0] for each in reversed(line) if each.name == "--config" and each.values), None)
    path, from_file = path or parser.get_default("config"), []
    filed = [Given(_name(f"--{key}"), values, True) for key, values in read_config_file(Path(path))] if path else []
    names = {each.name for each in [*filed, *line]}
    if "--model-path" in names and isinstance(parser.get_default("port"), int):  # and not a variable's text
        parser.set_defaults(port=SGLANG_PORT)
    if "--config" in (each.name for each in filed):
        raise ValueError(f"{path} cannot name another config")
    if filed:
        try:
            from_file, parser.exit_on_error = _Translation(parser, table).of([], filed, has_model=True), False
            parser.set_defaults(**vars(parser.parse_args(from_file)))
        except (ValueError, argparse.ArgumentError) as error:
            raise ValueError(f"{path}: {error}") from error
        parser.exit_on_error = True
    has_model = bool(bare or names & {"--model", "--model-path"}) or not parser.get_default("model")
    return from_file, _Translation(parser, table).of(bare, line, has_model=has_model)


def _split(words: list[str]) -> tuple[list[str], list[Given]]:
    """The words that follow no flag, and the flags."""
    bare, flags = list[str](), list[Given]()
    end = words.index("--") if "--" in words else len(words)
    for word in words[:end]:
        if match := FLAG.fullmatch(word):
            flags.append(Given(_name(match[1]), [] if match[2] is None else [match[2]], match[2] is not None))
        else:
            (flags[-1].values if flags and not flags[-1].is_exact else bare).append(word)
    return [*bare, *words[end + 1 :]], flags


def _name(spelling: str) -> str:
    name, dot, key = spelling.partition(".")
    return name.replace("_", "-") + dot + key


class _Translation:
    def __init__(self, parser: argparse.ArgumentParser, table: Table) -> None:
        self._parser, self._own = parser, parser._option_string_actions
        self._rows: dict[str, Row] = {}
        for names, outcome in table.items():
            for name, equals, more in (each.partition("=") for each in names.split()):
                outcomes = outcome if isinstance(outcome, dict) else {"*": outcome}
                self._rows[name] = Row(ALL if more else len(equals), outcomes)
        self._bare, self._words = list[str](), list[str]()
        self._passed_over: dict[Unneeded | Refused, list[str]] = {}

    def of(self, bare: list[str], flags: Iterable[Given], *, has_model: bool) -> list[str]:
        """Raises with every flag that is refused. With a model, a repeatable flag takes all the words after it."""
        self._bare += bare
        for each in flags:
            self._add(each, has_model)
        lines = [(each, ", ".join(dict.fromkeys(names))) for each, names in self._passed_over.items()]
        if refusals := [f"cannot take {names}: {each.instead}" for each, names in lines if isinstance(each, Refused)]:
            raise ValueError("\n       ".join(refusals))
        for each, names in lines:
            assert isinstance(each, Unneeded)
            log.warning("Ignoring %s: %s", names, each.why)
        return [*self._bare, *self._words]

    def _add(self, given: Given, has_model: bool = False) -> None:
        name, values, is_exact = given
        if (takes := self._takes(name, has_model)) is None:
            if name.startswith("--no-") and self._takes(on := name.replace("no-", "", 1)) == 0:
                self._bare += [] if is_exact else values
                return self._turn_off(on) if not is_exact or _is_on(name, values) else None
            names = [*self._own, *(each for each in self._rows if "*" not in each)]
            nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.75)
            advice = f"did you mean {nearest[0]}?" if nearest else "--help lists them"
            return self._pass_over(Refused(f"there is no such flag; {advice}"), name)
        if not is_exact:
            self._bare += values[takes:]
            values = values[:takes]
        if not takes:
            return self._use(name, None) if not values or _is_on(name, values) else self._turn_off(name)
        if not values:
            raise ValueError(f"{name} needs a value")
        for value in values if takes == ALL else [",".join(values)]:
            self._use(name, value)

    def _takes(self, name: str, has_model: bool = False) -> int | None:
        if action := self._own.get(name):
            is_list = action.nargs == "+" or (isinstance(action, Repeated) and has_model)
            return ALL if is_list else int(action.nargs != 0)
        return row.takes if (row := self._row(name)) else None

    def _row(self, name: str) -> Row | None:
        return self._rows.get(name) or next((row for each, row in self._rows.items() if fnmatchcase(name, each)), None)

    def _use(self, name: str, value: str | None) -> None:
        """Of one of our own flags, the table may only single out some values."""
        row = self._rows.get(name) if name in self._own else self._row(name)
        for patterns, outcome in row.outcomes.items() if row else ():
            is_any = patterns == "*"
            if (is_any and name in self._own) or not any(fnmatchcase(value or "", each) for each in patterns.split()):
                continue
            if not isinstance(outcome, str):
                return self._pass_over(outcome, name if row and [*row.outcomes] == ["*"] else f"{name} {value}")
            bare, flags = _split([outcome.replace("{}", value or "")])
            self._bare += bare
            for each in flags:
                self._add(each)
            return None
        return self._words.append(name if value is None else f"{name}={value}")

    def _turn_off(self, name: str) -> None:
        if action := self._own.get(name):
            self._parser.set_defaults(**{action.dest: False})
        elif (opposite := f"--no-{name[2:]}") in self._own or opposite in self._rows:
            self._use(opposite, None)
        elif (row := self._row(name)) and isinstance(row.outcomes["*"], Unneeded):
            self._pass_over(Unneeded("there is no such switch here"), opposite)

    def _pass_over(self, outcome: Unneeded | Refused, name: str) -> None:
        self._passed_over.setdefault(outcome, []).append(name)


def _is_on(name: str, values: list[str]) -> bool:
    try:
        return truth(",".join(values))
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"{name} {error}") from error
