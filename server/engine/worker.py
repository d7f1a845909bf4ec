"""The engine's own process, so that HTTP and prompt rendering never lengthen a step.

Run as `python -m ascua.server.engine.worker FD`, where FD is its end of a socket pair. It lives as long as the other.
"""

import os
import queue
import signal
import socket
import sys
import threading
from pathlib import Path

import jax.monitoring

from ..logs import show_logs
from . import wire
from .core import Core
from .startup import start_core


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # the server decides when work is drained
    show_logs()
    channel = socket.socket(fileno=int(sys.argv[1]))
    inbox: queue.SimpleQueue[wire.Command] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(channel, inbox), daemon=True).start()

    start = inbox.get()
    assert isinstance(start, wire.Start)
    try:
        core = start_core(Path(start.folder), start.options)
    except (ValueError, OSError, NotImplementedError) as error:
        channel.sendall(wire.frame(wire.Refused(str(error))))
        return
    channel.sendall(wire.frame(wire.Ready(core.capacity)))
    _serve(core, inbox, channel)


def _receive(channel: socket.socket, inbox: queue.SimpleQueue[wire.Command]) -> None:
    stream = channel.makefile("rb")
    try:
        while header := stream.read(wire.HEADER.size):
            inbox.put(wire.commands.decode(stream.read(*wire.HEADER.unpack(header))))
    finally:
        os._exit(0)  # the main thread may be deep in a step or a compilation


def _serve(core: Core, inbox: queue.SimpleQueue[wire.Command], channel: socket.socket) -> None:
    compilations = 0

    def count_compilation(event: str, duration_secs: float, **_: object) -> None:
        nonlocal compilations
        compilations += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(count_compilation)
    while True:
        if not core.is_busy:
            _apply(inbox.get(), core)
        while not inbox.empty():
            _apply(inbox.get(), core)
        outputs, stats = core.step(), core.scheduler.stats()
        stats.compilations = compilations
        channel.sendall(wire.frame(wire.Report(outputs, stats)))


def _apply(command: wire.Command, core: Core) -> None:
    match command:
        case wire.Submit(requests):
            for request in requests:
                core.scheduler.submit(request)
        case wire.Abort(ids):
            for id in ids:
                core.scheduler.end(id)
        case wire.Start():
            raise RuntimeError("the engine was started twice")


if __name__ == "__main__":
    main()
