"""Reads the text of a flag or a variable."""

import argparse
import contextlib
import json
import re
from collections.abc import Callable, Sequence
from fractions import Fraction

SIZE = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,12})?)([kmg])|([0-9]{1,12})([KMG])")
TRUE, FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def one_of(choices: Sequence[str], read: Callable[[str], str], text: str) -> str:
    if read(text) not in choices:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(choices)}, not {text!r}")
    return read(text)


def truth(text: str) -> bool:
    return one_of(TRUE + FALSE, str.lower, text.strip()) in TRUE


def size(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768, and only the first kind takes a fraction."""
    if match := SIZE.fullmatch(text.strip()):
        unit = match[2] or match[4]
        return int(Fraction(match[1] or match[3]) * (1000 if match[2] else 1024) ** ("kmg".index(unit.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number, as 4096, 25.6k or 32K, not {text!r}") from None


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        with contextlib.suppress(argparse.ArgumentTypeError):
            if least <= (value := size(text)) <= (most or value):
                return value
        limits = f"from {least} to {most}" if most else f"of at least {least}"
        raise argparse.ArgumentTypeError(f"must be a whole number {limits}, not {text!r}")

    return read


def texts(text: str) -> list[str]:
    """vLLM takes these in JSON."""
    items = json.loads(text) if text.lstrip().startswith("[") else text.split(",")
    return [str(item).strip() for item in items]


def number(least: float, most: float) -> Callable[[str], float]:
    def decimal(text: str) -> float:  # argparse's errors use its name
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be a number from {least} to {most}, not {text!r}")
        return float(text)

    return decimal


def numbers[T](read: Callable[[str], T]) -> Callable[[str], list[T]]:
    def list_of_numbers(text: str) -> list[T]:  # argparse's errors use its name
        return list(dict.fromkeys(map(read, text.split(","))))

    return list_of_numbers
