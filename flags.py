"""Command-line flags, each of which is also a variable: --kv-dtype is ASCUA_KV_DTYPE."""

import argparse
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from .server.engine.options import CHOICES, flag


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
        self.parser.set_defaults(run=run)

    def add(self, name: str, read: Callable, default: Any, meaning: str, *aliases: str, **more: Any) -> None:
        shown = meaning if default in (None, "auto") else f"{meaning} ({default})"
        # argparse reads a default that is a string as it would read the flag's value.
        self.parser.add_argument(
            flag(name), *aliases, type=read, default=_variable(name) or default, help=shown, **more
        )

    def add_choice(self, name: str, meaning: str, *aliases: str) -> None:
        self.add(name, str, "auto", meaning, *aliases, metavar="|".join(CHOICES[name]))

    def add_switch(self, name: str, meaning: str) -> None:
        is_on = _variable(name).lower() in ("1", "true", "yes", "on")
        self.parser.add_argument(flag(name), action="store_true", default=is_on, help=meaning)

    def add_list(self, name: str, meaning: str, *aliases: str) -> None:
        default = [item.strip() for item in value.split(",")] if (value := _variable(name)) else []
        self.parser.add_argument(flag(name), *aliases, action=_Repeated, default=default, help=f"{meaning}; repeatable")


class _Repeated(argparse.Action):
    """Appends, except that the first use replaces what the variable gave."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        before = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [values] if before is self.default else [*before, values])


def _variable(name: str) -> str:
    return os.environ.get(f"ASCUA_{name.upper()}", "")


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= (most or int(text)):
            limits = f"from {least} to {most}" if most else f"of at least {least}"
            raise argparse.ArgumentTypeError(f"must be a whole number {limits}, not {text!r}")
        return int(text)

    return read
