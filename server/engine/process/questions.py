"""What the server may ask of its engine, for an operator."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from . import wire
from .core import EngineCore
from .profiler import Profiler


class Questions:
    def __init__(self, core: EngineCore, send: Callable[[wire.Answer], None]) -> None:
        self._send, profiler = send, Profiler()
        # Each runs in the loop's thread, while steps may be on the device, so one that takes long gives a Future.
        # It refuses with a ValueError or an OSError.
        self._answerers: dict[str, Callable[..., Any]] = {
            "expert_load": partial(_expert_load, core),
            "reset_cache": core.scheduler.reset_cache,
            "start_profile": profiler.start,
            "stop_profile": profiler.stop,
        }

    def answer(self, question: wire.Question) -> None:
        try:
            given = self._answerers[question.name](*question.arguments)
        except (ValueError, OSError) as error:
            return self._send(wire.Answer(question.id, refusal=str(error)))
        if isinstance(given, Future):
            given.add_done_callback(lambda done: self._send(_answer_of(question.id, done)))
        else:
            self._send(wire.Answer(question.id, given))


def _expert_load(core: EngineCore, reset: bool) -> dict[str, Any]:
    if not core.expert_load:
        raise ValueError("the model has no experts")
    return core.expert_load.report(reset=reset)


def _answer_of(id: int, done: Future[Any]) -> wire.Answer:
    error = done.exception()
    return wire.Answer(id, refusal=str(error) or repr(error)) if error else wire.Answer(id, done.result())
