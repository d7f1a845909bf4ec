"""A collector of OpenTelemetry's spans over HTTP, on loopback."""

import contextlib
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class Collector(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.exports = f"http://127.0.0.1:{self.server_port}/v1/traces", list[bytes]()

    @property
    def spans(self) -> list[tuple[str, Any]]:
        """Each with its service's name."""
        return [
            (next(each.value.string_value for each in own.resource.attributes if each.key == "service.name"), span)
            for export in self.exports
            for own in ExportTraceServiceRequest.FromString(export).resource_spans
            for scope in own.scope_spans
            for span in scope.spans
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        assert isinstance(self.server, Collector)
        self.server.exports.append(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextlib.contextmanager
def collecting() -> Iterator[Collector]:
    with Collector() as collector:
        threading.Thread(target=collector.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield collector
        finally:
            collector.shutdown()
