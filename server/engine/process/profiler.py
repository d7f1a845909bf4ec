"""JAX's profiler, which an operator starts and stops while the engine serves."""

import logging
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax.profiler

log = logging.getLogger(__name__)

MOST_SECONDS = 120.0  # a profile is held in memory, so one that is forgotten ends itself


class Profiler:
    """It works in a thread of its own, as writing a profile can take many steps' time."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._folder, self._alarm = "", threading.Timer(0, self.stop)

    def start(self, folder: str) -> Future[str]:
        return self._thread.submit(self._start, folder)

    def stop(self) -> Future[str]:
        """Gives the folder, once the profile is there."""
        return self._thread.submit(self._stop)

    def _start(self, folder: str) -> str:
        if self._folder:
            raise ValueError("a profile is already being recorded")
        Path(folder).mkdir(parents=True, exist_ok=True)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # or the host would fall behind the device
        jax.profiler.start_trace(folder, profiler_options=options)
        self._folder, self._alarm = folder, threading.Timer(MOST_SECONDS, self.stop)
        self._alarm.daemon = True
        self._alarm.start()
        log.info("Recording a profile, for %.0f seconds at most", MOST_SECONDS)
        return folder

    def _stop(self) -> str:
        folder, self._folder = self._folder, ""
        if not folder:
            raise ValueError(f"no profile is being recorded; one ends by itself after {MOST_SECONDS:.0f} seconds")
        self._alarm.cancel()
        jax.profiler.stop_trace()
        log.info("Wrote a profile to %s", folder)
        return folder
