"""sweep.json. It is written after every timing, and is all that an interrupted sweep needs to go on."""

import logging
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ...server.engine.hosts import Hosts
from .noise import TIMED
from .study import Json, Study
from .trials import Timing

log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Record:
    model: str
    devices: int
    device: str
    context: int  # the first
    finished: bool = False
    setup: Json  # what its times depend on, beside the study
    rows: list[Json] = field(default_factory=list)
    skipped: list[Json] = field(default_factory=list)
    study: Study
    logprobs: dict[str, list[float | None]] = field(default_factory=dict)  # that other rows must agree with

    def row(self, names: Json) -> Json | None:
        return next((row for row in self.rows if names.items() <= row.items()), None)

    def count(self, names: Json) -> int:
        """The times that a row has been timed."""
        return len(row["samples"]["step_ms"]) if (row := self.row(names)) else 0

    def add(self, names: Json, timing: Timing, about: Json) -> None:
        """Counts are the same in every repeat, so the first's are kept."""
        if not (row := self.row(names)):
            self.rows.append(row := names | about | {"samples": {name: [] for name in TIMED}} | vars(timing))
        for name in TIMED:
            row["samples"][name].append(getattr(timing, name))


def resume(fresh: Record, path: Path, hosts: Hosts) -> Record:
    """The leader's unfinished record, if it is of the same study on the same devices."""
    earlier = hosts.exchange(None if hosts.index else _unfinished(fresh, path))[0]
    return msgspec.json.decode(earlier, type=Record) if earlier else fresh


def write_json(path: Path, value: Any) -> None:
    """Whole or not at all, even if hosts share the folder."""
    with (partial := path.with_suffix(f".{secrets.token_hex(4)}.partial")).open("wb") as file:
        file.write(msgspec.json.format(msgspec.json.encode(value), indent=1))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def differences(ones: Json, others: Json) -> list[str]:
    """The names whose values would be written differently."""
    return [
        name for name in ones | others if msgspec.json.encode(ones.get(name)) != msgspec.json.encode(others.get(name))
    ]


def _unfinished(fresh: Record, path: Path) -> str | None:
    try:
        earlier = msgspec.json.decode(path.read_bytes(), type=Record)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    if earlier.finished:
        return None
    if changed := differences(*(vars(each.study) | each.setup for each in (earlier, fresh))):
        aside = path.replace(path.with_name("sweep-unfinished.json"))
        log.warning("Starting afresh: the unfinished sweep here differs in its %s. It is now %s", changed[0], aside)
        return None
    log.info("Resuming %s, which has %d timings", path, sum(len(row["samples"]["step_ms"]) for row in earlier.rows))
    return msgspec.json.encode(earlier).decode()
