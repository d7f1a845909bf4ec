"""Routers, in a thread or as a process, and replicas that misbehave to order."""

import asyncio
import contextlib
import itertools
import queue
import socket
import subprocess
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ascua.server.router.placement import SESSION_SLACK, Affinity
from ascua.server.router.replica import Replica
from ascua.server.router.serve import RouterOptions, run
from ascua.tests.support.live import COMMAND, Client


def address(server):
    return server.url.removeprefix("http://")


def sessions_of(server, among):
    """Headers of the sessions whose home is `server`."""
    replicas = [Replica(address(other)) for other in among]
    for key in map(str, itertools.count()):
        if max(replicas, key=Affinity.of(key.encode(), SESSION_SLACK).weight).address == address(server):
            yield {"x-session-affinity": key}


@contextlib.contextmanager
def routing(*replicas, keys=(), prefill=(), **more):
    """A client of a router in this process. Each replica is a URL, or has one; with `prefill`, of a decode pool."""
    urls, prefill = ([getattr(item, "url", item) for item in items] for items in (replicas, prefill))
    options = RouterOptions("127.0.0.1", 0, list(keys), False, *([[], prefill, urls] if prefill else [urls]), **more)
    started, signals = queue.Queue(), asyncio.Queue()
    running = run(options, signals, lambda url: started.put((url, asyncio.get_running_loop())))
    thread = threading.Thread(target=asyncio.run, args=[running], daemon=True)
    thread.start()
    url, loop = started.get(timeout=60)
    try:
        with Client(url) as client:
            yield client
    finally:
        loop.call_soon_threadsafe(lambda: [signals.put_nowait(None) for _ in range(2)])
        thread.join(10)


@contextlib.contextmanager
def router_process(*replicas, env=None):
    """A client of `ascua router`, with its `process`."""
    command = [*COMMAND, "router", "--port", "0", *(f"--replica={replica.url}" for replica in replicas)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            with Client(process.stdout.readline().split()[-1]) as client:
                client.process = process
                yield client
        finally:
            process.kill()


@dataclass
class Seen:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class Exchange(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self):
        replica, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        replica.thawed.wait()
        if self.path == "/ready":
            replica.probes += 1
            self.whole(200 if replica.is_ready else 503)
        elif self.path == "/metrics":
            self.whole(body=replica.metrics.encode())
        else:
            headers = {name.lower(): value for name, value in self.headers.items()}
            replica.seen.append(Seen(self.command, self.requestline.split()[1], headers, body))
            replica.act(self)

    do_GET = do_POST = do_DELETE = do_HEAD = answer

    def whole(self, status=200, body=b"", **headers):
        self.head(status, {"content-length": len(body)} | headers)
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def stream(self, *chunks, kind="text/event-stream"):
        self.head(200, {"content-type": kind, "transfer-encoding": "chunked"})
        self.chunks(*chunks)

    def chunks(self, *chunks):
        """An empty one is the end."""
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def die(self):
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, *arguments):
        pass


class MockReplica(ThreadingHTTPServer):
    """Answers probes by itself, and gives every other request to `act`."""

    def __init__(self, act=Exchange.whole, host="127.0.0.1", port=0):
        super().__init__((host, port), Exchange)
        self.url, self.act, self.seen = f"http://{host}:{self.server_port}", act, []
        self.is_ready, self.metrics, self.probes, self.thawed = True, "", 0, threading.Event()
        self.thawed.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # routers hang up

    def server_close(self):
        self.thawed.set()
        self.shutdown()
        super().server_close()
