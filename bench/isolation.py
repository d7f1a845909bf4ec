"""How long other clients' streams pause while one sends its worst, on a stand-in device. Linux only.

python -m ascua.bench.isolation FOLDER [CASE...] [--router]      # FOLDER has Kimi's config, tokenizer and chat template

Each case is sent at two sizes, ten times apart, so time and memory should grow by ten at most.
"""

import argparse
import contextlib
import gc
import json
import random
import threading
import time
import urllib.error
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..server.api.intake import SMALL_OBJECTS
from .host import STAND_IN, STEP_MS
from .load.traffic import random_words
from .support.processes import ASCUA, Server, family, post, request, running
from .support.tables import print_table

CHAT, COMPLETIONS, STREAMS = "/v1/chat/completions", "/v1/completions", 8
Json = dict[str, Any]


def _said(text: str, **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def _words(count: int) -> str:
    return random_words(random.Random(count), count)


def _tool(schema: Json, **fields: Any) -> Json:
    return _said("hi", tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}], **fields)


def _optional(count: int) -> Json:
    return {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(count)}}


def _deep(lines: int) -> Json:
    schema: Json = {"type": "string", "description": "a\n" * lines}
    for _ in range(200):
        schema = {"type": "object", "properties": {"p": schema}}
    return schema


# The route, the larger size, and the body of a size.
CASES: dict[str, tuple[str, int, Callable[[int], Json]]] = {
    "words": (CHAT, 100_000, lambda n: _said(_words(n))),
    "special tokens": (CHAT, 30_000, lambda n: _said("[EOS] " * n)),
    "messages": (CHAT, 100_000, lambda n: _said("", messages=[{"role": "user"}] * n)),
    "unknown field": (CHAT, 8_000_000, lambda n: _said("hi", unknown=[[]] * n)),
    "unknown names": (CHAT, 2_000_000, lambda n: _said("hi") | dict.fromkeys(map(str, range(n)), 0)),
    "lists in a tool": (CHAT, 8_000_000, lambda n: _tool({"examples": [[]] * n})),
    "deep tool": (CHAT, 50_000, lambda n: _tool(_deep(n))),
    "required tool": (CHAT, 5000, lambda n: _tool(_optional(n), tool_choice="required")),
    "tokenize": ("/tokenize", 5_000_000, lambda n: {"prompt": _words(n)}),
    "detokenize": ("/detokenize", 4_000_000, lambda n: {"tokens": [1000] * n}),
    "echoed tools": (
        "/v1/responses",
        30_000_000,
        lambda n: {"input": "hi", "max_output_tokens": 1, "tools": [{"type": "function", "name": "f", "x": "x" * n}]},
    ),
    "prompts": (COMPLETIONS, 1000, lambda n: {"prompt": [[token] * 1000 for token in range(n)], "max_tokens": 1}),
    "choices": (COMPLETIONS, 120_000, lambda n: {"prompt": [n] * n, "n": 128, "max_tokens": 1}),
    "scored prompt": (
        COMPLETIONS,
        120_000,
        lambda n: {"prompt": [n] * n, "max_tokens": 0, "echo": True, "logprobs": 20},
    ),
    "scored choices": (CHAT, 500, lambda n: _said("hi", n=128, max_tokens=n, logprobs=True, top_logprobs=20)),
}
BURST = "burst"  # its size is a number of requests at once, each as large as the HTTP process reads by itself
CASES[BURST] = CHAT, 100, lambda _: _said("", messages=[{"role": "user", "content": _words(40)}] * (SMALL_OBJECTS - 1))


class Watch:
    """Other clients' streams, a probe of /health, and the memory of all the server's processes."""

    def __init__(self, server: Server) -> None:
        self._server, self.is_over = server, False
        self.reset()
        for watch in [*[self._stream] * STREAMS, self._probe]:
            threading.Thread(target=watch, daemon=True).start()

    def reset(self) -> None:
        self.pause = self.health = 0.0
        self.base = self.peak = _resident_bytes(self._server.pid)

    def _stream(self) -> None:
        fields = {"prompt": "Hello", "max_tokens": 10**6, "ignore_eos": True, "stream": True}
        with post(self._server.url + COMPLETIONS, fields) as response:
            last = time.monotonic()
            while response.readline() and not self.is_over:
                self.pause, last = max(self.pause, time.monotonic() - last), time.monotonic()

    def _probe(self) -> None:
        while not self.is_over:
            began = time.monotonic()
            request(f"{self._server.url}/health").close()
            self.health = max(self.health, time.monotonic() - began)
            self.peak = max(self.peak, _resident_bytes(self._server.pid))
            time.sleep(0.05)


def _resident_bytes(pid: int) -> int:
    pages = 0
    for each in family(pid):
        with contextlib.suppress(OSError):  # it has just ended
            pages += int(Path(f"/proc/{each}/statm").read_text().split()[1])
    return 4096 * pages


def _send_all(url: str, body: bytes, count: int) -> int:
    with ThreadPoolExecutor(count) as threads:
        return max(threads.map(_send, [url] * count, [body] * count))


def _send(url: str, body: bytes) -> int:
    try:
        with request(url, body) as response:
            while response.read(2**16):
                pass
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def measure(folder: str, names: list[str], has_router: bool) -> Iterator[list[object]]:
    sizes = {name: (CASES[name][1] // 10, CASES[name][1]) for name in names}
    bodies = {(name, size): json.dumps(CASES[name][2](size)).encode() for name in names for size in sizes[name]}
    with contextlib.ExitStack() as stack:
        (server,) = stack.enter_context(running([*STAND_IN, "--model", folder, "--step-ms", str(STEP_MS)]))
        if has_router:
            (server,) = stack.enter_context(running([*ASCUA, "router", "--replica", server.url]))
        gc.freeze()  # or a collection in this process would look like a pause of the server's
        watch = Watch(server)
        time.sleep(1)
        for (name, size), body in {("nothing", 0): b"", **bodies}.items():
            watch.reset()
            began, count = time.monotonic(), size if name == BURST else 1
            status = _send_all(server.url + CASES[name][0], body, count) if body else time.sleep(3)
            seconds = time.monotonic() - began
            time.sleep(0.5)
            figures = len(body) / 1e6, seconds, (watch.peak - watch.base) / 1e6, 1000 * watch.pause, 1000 * watch.health
            yield [name, f"{size:,}", status or "", *(f"{each:.{2 if each < 10 else 0}f}" for each in figures)]
        watch.is_over = True
        time.sleep(0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--router", action="store_true", help="go through one, and watch its memory")
    arguments = parser.parse_args()
    headings = ["Case", "Size", "Status", "Body, MB", "Seconds", "More memory, MB", "Longest pause, ms", "/health, ms"]
    print_table(
        f"Beside {STREAMS} streams, at {STEP_MS} ms a step",
        headings,
        measure(arguments.folder, arguments.cases or [*CASES], arguments.router),
    )
