"""The life of every host but the leader. It is one process, and listens for no requests."""

import logging
import os
import signal
import time
from typing import Any, NoReturn

from ....checkpoints.folder import find_model
from ..hosts import Hosts, give_up
from ..options import Options
from .startup import start_runner

log = logging.getLogger(__name__)

CAUSE_SECONDS = 2.0  # a collective fails as soon as a host is lost, but only the channel can say which


def follow(model: str, options: Options) -> NoReturn:
    """Exits with 0 once the leader has drained, and with 1 if anything fails."""
    signals: list[int] = []

    def count_signal(number: int, _: Any) -> None:
        signals.append(number)
        if len(signals) > 1:
            give_up("a second signal came")

    _on_signals(lambda *_: os._exit(0))  # nothing is lost before the first request
    try:
        folder = find_model(model, options.revision, may_be_config=options.random_weights)
        hosts = Hosts(options)
        runner, *_ = start_runner(model, folder, options, hosts)
        _on_signals(count_signal)
        log.info("Ready to run the leader's steps")
        hosts.follow(runner.run, wants_drain=lambda: bool(signals))
    except (ValueError, OSError, NotImplementedError) as error:
        give_up(str(error))
    except Exception as error:
        time.sleep(CAUSE_SECONDS)
        log.exception("A step failed")
        give_up(str(error))
    os._exit(0)


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
