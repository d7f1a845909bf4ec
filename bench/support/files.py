"""Users' text files, however they were saved."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

MOST_BYTES = 256 << 20


def read_text(path: Path) -> str:
    with path.open("rb") as file:  # a pipe has no size
        if path.stat().st_size > MOST_BYTES or len(content := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise ValueError(f"{path} is over the limit of {MOST_BYTES >> 20} MiB; give a sample of it")
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not text in UTF-8; save it as UTF-8") from None


def read_json_lines[T](path: Path, read_record: Callable[[Any], Iterable[T]]) -> Iterator[T]:
    """A ValueError of `read_record` is given its line's number."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line := line.removeprefix("\ufeff").strip():  # files that were joined have a mark in the middle
                yield from read_record(msgspec.json.decode(line))
        except msgspec.ValidationError as error:  # which is a DecodeError too
            raise ValueError(f"{path}, line {number}: {error}") from None
        except msgspec.DecodeError as error:
            raise ValueError(f"{path}, line {number}: not one whole JSON object ({error})") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
