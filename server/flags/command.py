"""A command, each of whose flags is also a variable: --kv-dtype is ASCUA_KV_DTYPE."""

import argparse
import dataclasses
import difflib
import logging
import os
import re
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from ..engine.options import flag
from .values import FALSE, TRUE, one_of, truth

log = logging.getLogger(__name__)

SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://.*")  # what Kubernetes puts in NAME_PORT, for each Service


def fields_of(options: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        field.name: getattr(arguments, field.name) for field in dataclasses.fields(options) if field.name in arguments
    }


class Command:
    def __init__(self, commands: Any, name: str, summary: str, run: Callable[..., None]) -> None:
        epilog = (
            "Every flag is also a variable: --kv-dtype is ASCUA_KV_DTYPE. Commas separate a repeated flag's values."
        )
        self.parser: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, epilog=epilog, allow_abbrev=False
        )
        self._variables: list[str] = []  # that it reads
        self.parser.set_defaults(run=run, variables=self._variables)
        self.omitted: Container[str] = ()  # of the flags that commands share
        self.repeated: Container[str] = ()

    def add(self, name: str, read: Callable, default: Any, meaning: str, *aliases: str, **more: Any) -> None:
        if name in self.omitted:
            return
        if name in self.repeated:
            return self.add_list(name, meaning, *aliases, **more)
        shown = meaning if default in (None, "auto") else f"{meaning} ({default})"
        if "choices" in more:  # argparse reads a default that is a string as a value, but skips this check
            read = partial(one_of, more["choices"], read)
        default = self._variable(name) or default
        self.parser.add_argument(flag(name), *aliases, type=read, default=default, help=shown, **more)

    def add_switch(self, name: str, meaning: str, *aliases: str) -> None:
        if name in self.omitted:
            return
        default = self._variable(name, is_switch=True) or False
        switch = self.parser.add_argument(flag(name), *aliases, action="store_true", default=default, help=meaning)
        switch.type = truth  # for its variable

    def add_list(self, name: str, meaning: str, *aliases: str, **more: Any) -> None:
        items = value.split(";" if name == "mesh" else ",") if (value := self._variable(name)) else []
        default, meaning = [item.strip() for item in items], f"{meaning}; repeatable"
        self.parser.add_argument(flag(name), *aliases, action=Repeated, default=default, help=meaning, **more)

    def _variable(self, name: str, is_switch: bool = False) -> str:
        self._variables.append(variable := f"ASCUA_{name.upper()}")
        value = "" if _is_service_link(variable) else os.environ.get(variable, "")
        # --trace is a switch of sweep's and a file of other commands', so each takes only its own kind of value.
        return "" if name == "trace" and is_switch != (value.strip().lower() in TRUE + FALSE) else value


class Repeated(argparse.Action):
    """Appends, except that the first use replaces what the variable gave."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest)
        given = values if self.nargs else [values]
        setattr(namespace, self.dest, given if before is self.default else [*before, *given])


def warn_of_ignored_variables(own: Sequence[str], known: Container[str]) -> None:
    """`own` are those of the command that runs, and `known` those of any."""
    for name, value in os.environ.items():
        if name in own and _is_service_link(name):
            log.warning("Ignoring %s=%s, which Kubernetes sets for a Service", name, value)
        elif name.startswith("ASCUA_") and name not in known and not _is_service_link(name):
            for meant in difflib.get_close_matches(name, own, n=1, cutoff=0.9):
                log.warning("Ignoring %s, which is no flag's variable. Did you mean %s?", name, meant)


def _is_service_link(variable: str) -> bool:
    return variable.endswith("_PORT") and bool(SERVICE_LINK.fullmatch(os.environ.get(variable, "")))
