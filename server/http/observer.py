"""Gives each request, however it came and ended, one line in the log, its counts and its span."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from http.client import responses
from typing import Any

import msgspec

from ..engine.messages import CANCELLED, Prefilled
from ..logs import request_id
from .auth import Keys
from .record import LEFT, Record, Summary, current_record
from .request_metrics import RequestMetrics

log = logging.getLogger(__name__)

POLLED = ("/health", "/ready", "/metrics", "/stats")


class Observer:
    def __init__(self, keys: Keys, otlp_endpoint: str | None = None, role: str = "", by_account: bool = False) -> None:
        """`role` tells this process's spans from those of the others."""
        self._keys, self.metrics, self._tracer = keys, RequestMetrics(by_account), None
        if otlp_endpoint:
            try:
                from .tracing import Tracer
            except ImportError as error:
                raise ValueError(f"--otlp-traces-endpoint needs the extra ascua[otel]: {error}") from error
            self._tracer = Tracer(otlp_endpoint, role)

    @contextlib.contextmanager
    def watching(self, record: Record, trace_headers: Mapping[str, str]) -> Iterator[None]:
        """Within it, `record` is the current one."""
        is_polled, record.traceparent = record.route in POLLED, trace_headers.get("traceparent", "")
        span = self._tracer.start(record, trace_headers) if self._tracer and not is_polled else None
        tokens = request_id.set(record.id), current_record.set(record)
        try:
            yield
        finally:
            fields = self._fields_of(record)
            if not is_polled:
                self.metrics.count(record, fields.get("account"))
            if span:
                span.end(fields)
            level = logging.WARNING if record.outcome >= 500 or record.outcome == 429 else logging.INFO
            log.log(logging.DEBUG if is_polled else level, "Request", extra={"fields": fields})
            request_id.reset(tokens[0])
            current_record.reset(tokens[1])

    def note_prefilled(self, done: Prefilled) -> None:
        """It came from a decode pool's engine, and not by HTTP."""
        record = Record(done.origin.request_id, "PREFILL", status=200, began=time.monotonic() - done.seconds)
        record.summary = Summary(done.tokens, done.cached_tokens, queue_seconds=done.queued_seconds)
        record.more["rank"] = str(done.rank)
        with self.watching(record, {"traceparent": done.origin.traceparent}):
            if done.failure == CANCELLED:
                record.status, record.summary.ended = LEFT, "client_left"
            elif done.failure:
                record.note_error(503, done.failure)

    async def close(self) -> None:
        if self._tracer:
            await self._tracer.flush()

    def _fields_of(self, record: Record) -> dict[str, Any]:
        own = record.summary
        fields: dict[str, Any] = {"method": record.method, "route": record.route[:200], "status": record.status}
        fields["account"] = record.account and self._keys.name_of(record.account)
        fields |= msgspec.structs.asdict(own) | {"ended": own.ended or "answered"}
        if record.status >= 400 and not own.reason:
            fields["reason"] = responses.get(record.status)
        fields |= {"seconds": time.monotonic() - record.began, **record.more, "trace_id": record.traceparent[3:35]}
        return {
            name: round(value, 4) if isinstance(value, float) else value
            for name, value in fields.items()
            if value not in (None, "")
        }
