"""How Ascua's commands log, and show progress."""

import contextlib
import contextvars
import functools
import json
import logging
import logging.handlers
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

LOG_SECONDS = 10
LEVELS, FORMATS = ("debug", "info", "warning", "error"), ("text", "json")
BARE = re.compile(r"[\w./:,#@+-]+", re.ASCII)  # a field's value that needs no quotes

request_id = contextvars.ContextVar("request_id", default="")


class Formatter(logging.Formatter):
    """A line may have `extra={"fields": ...}`, whose values are numbers and any text."""

    def __init__(self, *, is_json: bool) -> None:
        super().__init__()
        self._is_json = is_json

    def format(self, record: logging.LogRecord) -> str:
        id, fields, error = request_id.get(), getattr(record, "fields", {}), record.exc_info and record.exc_info[1]
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        trace = error and (frames_of(error) if id else "".join(traceback.format_exception(error)).rstrip())
        if self._is_json:
            line = {"time": when, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
            more = {"request_id": id, "traceback": trace}
            return json.dumps(line | {name: value for name, value in more.items() if value} | fields)
        pairs = (
            f"{name}={value if BARE.fullmatch(str(value)) else json.dumps(value)}" for name, value in fields.items()
        )
        text = " ".join([when, record.levelname, *[f"[{id}]"] * bool(id), record.getMessage(), *pairs])
        return f"{text}\n{trace}" if trace else text


_handler = logging.StreamHandler()


def set_logs(level: str | None, form: str | None) -> None:
    """For `show_logs`, in this process and in those that it starts."""
    os.environ.update({name: each for name, each in [("ASCUA_LOG_LEVEL", level), ("ASCUA_LOG_FORMAT", form)] if each})


def show_logs() -> None:
    """Libraries' warnings and uncaught errors take the same form."""
    level = os.environ.get("ASCUA_LOG_LEVEL", "").lower()
    _handler.setFormatter(Formatter(is_json=logs_json()))
    _handler.setLevel(level.upper() if level in LEVELS else logging.INFO)
    logging.getLogger().addHandler(_handler)
    logging.getLogger("ascua").setLevel(_handler.level)
    logging.captureWarnings(True)
    sys.excepthook = lambda _, error, __: _log_uncaught(error)
    threading.excepthook = lambda raised: _log_uncaught(raised.exc_value)


def logs_json() -> bool:
    return os.environ.get("ASCUA_LOG_FORMAT", "").lower() == "json"


@contextlib.contextmanager
def holding_logs() -> Iterator[None]:
    """While the flags are read that say how to show them."""
    held, root = logging.handlers.BufferingHandler(sys.maxsize), logging.getLogger()
    show_logs()
    root.removeHandler(_handler)
    root.addHandler(held)
    try:
        yield
    finally:
        root.removeHandler(held)
        show_logs()
        for record in held.buffer:
            root.handle(record)


def frames_of(error: BaseException) -> str:
    """A traceback without its errors' messages, which may quote a prompt or a reply."""
    parts: list[str] = []
    link: BaseException | None = error
    while link and len(parts) < 8:
        frames = getattr(link, "helper_frames", "") or "".join(traceback.format_tb(link.__traceback__))
        cause = f": {os.strerror(link.errno)}" if isinstance(link, OSError) and isinstance(link.errno, int) else ""
        parts.append(f"Traceback (most recent call last):\n{frames}{type(link).__name__}{cause}")
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return "\n\nThat led to:\n\n".join(reversed(parts))


def _log_uncaught(error: Any) -> None:
    if not isinstance(error, SystemExit):
        logging.getLogger(__name__).error("An error was not caught", exc_info=error)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that adds a share of the whole. Without a terminal, progress is logged now and then."""
    if sys.stderr.isatty() and not logs_json():
        from rich.console import Console  # a bare GPU machine need not have it
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as progress:
            yield functools.partial(progress.advance, progress.add_task(title, total=1))
        return
    done, logged = 0.0, time.monotonic()

    def advance(share: float) -> None:
        nonlocal done, logged
        done += share
        if time.monotonic() > logged + LOG_SECONDS:
            logged = time.monotonic()
            logging.getLogger(__name__).info("%s: %.0f%%", title, 100 * done)

    yield advance
