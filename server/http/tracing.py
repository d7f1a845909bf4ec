"""OpenTelemetry's spans: one for each request in each process that works on it, made of its line's fields."""

import asyncio
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ... import __version__
from .record import Record

FLUSH_SECONDS = 3.0  # that an exit waits for the collector
# OpenTelemetry's names for HTTP, and vLLM's for the rest. Any other field is ascua.FIELD.
ATTRIBUTES = {
    "method": "http.request.method",
    "route": "url.path",
    "status": "http.response.status_code",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "output_tokens": "gen_ai.usage.completion_tokens",
    "queue_seconds": "gen_ai.latency.time_in_queue",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
    "seconds": "gen_ai.latency.e2e",
}

_propagator = TraceContextTextMapPropagator()


@dataclass(frozen=True)
class Span:
    span: trace.Span
    record: Record

    def end(self, fields: dict[str, Any]) -> None:
        record, own = self.record, self.record.summary
        attributes = {
            ATTRIBUTES.get(name, f"ascua.{name}"): value
            for name, value in fields.items()
            if name != "trace_id" and (record.is_http or name not in ("method", "status"))
        }
        self.span.set_attributes(attributes | {"gen_ai.request.id": record.id})
        if record.outcome >= 500:
            self.span.set_status(trace.StatusCode.ERROR, own.reason)
        self.span.end()


class Tracer:
    def __init__(self, endpoint: str, role: str) -> None:
        """The SDK's own variables choose the sampler, the headers and the rest."""
        name = os.environ.get("OTEL_SERVICE_NAME") or "-".join(filter(None, ["ascua", role]))
        resource = Resource.create({"service.name": name, "service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("ascua")

    def start(self, record: Record, headers: Mapping[str, str]) -> Span:
        """It becomes the record's `traceparent`."""
        name = f"{record.method} {record.handler}".strip() if record.is_http else record.method.lower()
        began = time.time_ns() - int(1e9 * (time.monotonic() - record.began))
        parent = _propagator.extract(headers, Context())
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=began)
        _propagator.inject(carrier := dict[str, str](), trace.set_span_in_context(span))
        record.traceparent = carrier.get("traceparent", "")
        return Span(span, record)

    async def flush(self) -> None:
        """In a thread that an exit does not wait for, as the SDK tries a dead collector again and again."""
        flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, gRPC unless a variable says otherwise; but only HTTP's endpoints have a path."""
    url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
    said = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    has_path = bool(url.path.strip("/"))
    protocol = said or ("http/protobuf" if has_path else "grpc")
    if protocol == "grpc" and url.hostname and url.scheme in ("grpc", "http", "https") and not has_path:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc(url.netloc, insecure=url.scheme != "https")
    if protocol == "http/protobuf" and url.hostname and url.scheme in ("http", "https"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

        return OverHttp(endpoint if has_path else f"{endpoint.rstrip('/')}/v1/traces")
    raise ValueError(
        f"--otlp-traces-endpoint {endpoint} does not suit the protocol {protocol}: "
        "give grpc://HOST:4317 for grpc, or http://HOST:4318/v1/traces for http/protobuf"
    )
