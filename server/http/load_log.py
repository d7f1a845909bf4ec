"""A line about the whole engine now and then, so that the log shows what a slow request ran beside."""

import logging
import time

from ..engine.messages import Stats
from ..engine.process.wire import Report

log = logging.getLogger(__name__)

EVERY_SECONDS = 10.0
TOTALS = ("prompt_tokens", "cached_tokens", "generated_tokens", "preemptions")


class LoadLog:
    def __init__(self) -> None:
        self._since, self._before, self._steps, self._longest = time.monotonic(), Stats(), 0, 0.0

    def add(self, report: Report, kv_use: float, now: float) -> None:
        """An idle engine gets no line."""
        for step in report.steps:
            self._steps, self._longest = self._steps + 1, max(self._longest, step.seconds)
        if now < self._since + EVERY_SECONDS:
            return
        stats = report.stats
        if self._steps or stats.running or stats.waiting:
            fields = {"running": stats.running, "waiting": stats.waiting, "queue_running": stats.queued_running}
            fields |= {"kv_use": round(kv_use, 3), "seconds": round(now - self._since, 1)}
            fields |= {name: getattr(stats, name) - getattr(self._before, name) for name in TOTALS}
            fields |= {"steps": self._steps, "longest_step_seconds": round(self._longest, 4)}
            log.info("Load", extra={"fields": fields})
        self._since, self._before, self._steps, self._longest = now, stats, 0, 0.0
