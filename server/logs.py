"""How Ascua's commands log, and show progress."""

import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

LOG_SECONDS = 10

request_id = contextvars.ContextVar("request_id", default="")


def show_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(request)s%(message)s", "%H:%M:%S"))
    handler.addFilter(_name_request)
    logger = logging.getLogger("ascua")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _name_request(record: logging.LogRecord) -> bool:
    record.request = f"[{id}] " if (id := request_id.get()) else ""
    return True


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that adds a share of the whole. Without a terminal, progress is logged now and then."""
    console, logged = Console(stderr=True), time.monotonic()
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=1)

        def advance(share: float) -> None:
            nonlocal logged
            progress.advance(task, share)
            if not console.is_terminal and time.monotonic() > logged + LOG_SECONDS:
                logged = time.monotonic()
                logging.getLogger(__name__).info("%s: %.0f%%", title, progress.tasks[0].percentage)

        yield advance
