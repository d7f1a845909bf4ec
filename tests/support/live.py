"""A real `ascua serve` process."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-P", "-m", "ascua"]
SMALL = ["--dtype", "float32", "--kv-tokens", "1024", "--max-running", "4", "--max-step-tokens", "16"]


class Client(httpx.Client):
    def __init__(self, url, key=None):
        self.url = url
        super().__init__(base_url=url, timeout=120, headers={"authorization": f"Bearer {key}"} if key else {})

    def events(self, path, **fields):
        """Each event's data, parsed unless it is [DONE]."""
        response = self.post(path, json=fields | {"stream": True})
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        data = [block.removeprefix("data: ") for block in response.text.split("\n\n") if block.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def begin(self, path, **fields):
        """Sends a request on a bare socket, and reads nothing."""
        body = json.dumps(fields).encode()
        connection = socket.create_connection((self.base_url.host, self.base_url.port))
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n"
        connection.sendall(f"{head}Authorization: {self.headers.get('authorization', '-')}\r\n\r\n".encode() + body)
        return connection

    def metric(self, name, **labels):
        samples = [s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_until_idle(self):
        gauges = ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"]
        wait_for(lambda: not any(map(self.metric, gauges)))


def with_folder(folder):
    """The variable for a process that imports from there first."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def with_support():
    """The variables for a process that imports this package."""
    return os.environ | with_folder(Path(__file__).parents[1])


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, *flags, key=None):
    """A client of the server, with its `process` and the `curl` line that it printed."""
    command = [*COMMAND, "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            curl = next(line for line in process.stdout if line.startswith("curl"))
            with Client(re.search(r"http://[\d.:]+", curl)[0], key) as client:
                client.process, client.curl = process, curl
                yield client
        finally:
            process.kill()
