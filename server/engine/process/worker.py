"""The engine's own process, so that HTTP and prompt rendering never lengthen a step.

Its last argument is its end of a socket pair. It lives as long as the other end.
"""

import contextlib
import dataclasses
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NoReturn

import jax.monitoring

from ...logs import show_logs
from ..hosts import Hosts, give_up
from ..options import Options
from . import wire
from .core import EngineCore
from .follower import CAUSE_SECONDS
from .questions import Questions
from .startup import start_core

log = logging.getLogger(__spec__.name)  # __name__ may be __main__

IDLE_SECONDS = 0.2  # between reports, when there is no step
Starter = Callable[[str, Path, Options, Hosts], tuple[EngineCore, int]]


class Link:
    """To the server."""

    def __init__(self, descriptor: int) -> None:
        self._socket, self._sending = socket.socket(fileno=descriptor), threading.Lock()
        self.start: Future[wire.Start] = Future()
        self.on_command: Callable[[wire.Command], None] = lambda _: os._exit(1)  # none comes before Ready
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, reply: wire.Reply) -> None:
        with self._sending:
            self._socket.sendall(wire.frame(reply))

    def end_with(self, reply: wire.Refused | wire.Failed) -> NoReturn:
        try:
            self.send(reply)
        finally:
            os._exit(1)  # the main thread may be deep in a step or a compilation

    def beat(self) -> None:
        """For a thread of its own, as a sound step may take minutes."""
        with contextlib.suppress(OSError):  # the thread that receives deals with a lost server
            while True:
                self.send(wire.Ping())
                time.sleep(wire.HEARTBEAT_SECONDS)

    def _receive(self) -> None:
        stream = self._socket.makefile("rb")
        try:
            while header := stream.read(wire.HEADER.size):
                command = wire.commands.decode(stream.read(*wire.HEADER.unpack(header)))
                if isinstance(command, wire.Submit):
                    command = command.with_pixels(stream.read)
                if isinstance(command, wire.Start):
                    if (command.options.hosts or 1) > 1:
                        self._socket.settimeout(command.options.host_timeout)
                    self.start.set_result(command)
                elif not isinstance(command, wire.Ping):
                    self.on_command(command)
        except TimeoutError:
            give_up("the server's HTTP process has frozen")
        except ConnectionError:
            pass  # the server has gone, and left some reports unread
        except Exception as error:
            log.exception("A command could not be read")
            give_up(f"a command of the server's could not be read: {error}")
        os._exit(0)


def main(start_engine: Starter = start_core) -> NoReturn:
    try:
        _start_and_serve(start_engine)
    except Exception:
        log.exception("The engine failed")
        os._exit(1)  # an ordinary exit would wait for the other hosts


def _start_and_serve(start_engine: Starter) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the server decides when work is drained
    show_logs()
    link = Link(int(sys.argv[-1]))
    start = link.start.result()
    try:
        hosts = Hosts(start.options, on_loss=lambda reason: link.end_with(wire.Failed(reason)))
        core, transfer_port = start_engine(start.model, Path(start.folder), start.options, hosts)
    except (ValueError, OSError, NotImplementedError) as error:
        link.end_with(wire.Refused(str(error)))
    questions = Questions(core, link.send)
    link.on_command = lambda command: core.defer(lambda: _apply(command, core, hosts, link, questions))
    link.send(wire.Ready(dataclasses.replace(core.capacity, transfer_port=transfer_port)))
    threading.Thread(target=link.beat, daemon=True).start()
    try:
        _serve(core, hosts, link)
    except Exception:
        time.sleep(CAUSE_SECONDS * (hosts.count > 1))
        raise


def _serve(core: EngineCore, hosts: Hosts, link: Link) -> NoReturn:
    def count_compilation(event: str, duration_secs: float, **_: object) -> None:
        core.scheduler.totals.compilations += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    gc.freeze()  # or a full collection walks all of JAX in the middle of a step
    gc.set_threshold(100_000)  # steps make no cycles, and admitting a long prompt makes thousands of tuples
    while True:
        if hosts.is_drain_wanted():
            link.send(wire.Drain())
        outputs, scheduler = core.step(IDLE_SECONDS), core.scheduler
        ended = _take(scheduler.step_times), _take(scheduler.prefilled)
        link.send(wire.Report(outputs, scheduler.stats(), scheduler.take_scores(), *ended))


def _take[T](items: deque[T]) -> list[T]:
    return [items.popleft() for _ in range(len(items))]


def _apply(command: wire.Command, core: EngineCore, hosts: Hosts, link: Link, questions: Questions) -> None:
    match command:
        case wire.Submit():
            ranks = core.scheduler.submit(*(requests := command.requests()))
            if core.scheduler.limits.ranks > 1:
                link.send(wire.Placed({request.id: rank for request, rank in zip(requests, ranks, strict=True)}))
        case wire.Abort(ids):
            for id in ids:
                core.scheduler.end(id)
        case wire.Question():
            questions.answer(command)
        case wire.Stop():
            core.finish()
            hosts.dismiss()
            os._exit(0)


if __name__ == "__main__":
    main()
