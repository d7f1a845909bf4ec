"""One stream of Granite from Ascua and from llama.cpp, side by side over HTTP, with Ascua's memory and start time.

    python -m ascua.bench.llama_cpp --llama-server PATH --gguf PATH [-- flags for `ascua serve`]

Linux only. Both servers stay up and take turns, so that a noisy machine slows both alike.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

POOL_TOKENS = "4096"
START_SECONDS = 900
DEFAULT_FLAGS = ["--weights", "int4", "--dense-weights", "int4", "--kv-dtype", "fp8"]
PROMPT = "Here is a long and detailed history of the lighthouse, from its building to the present day."


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    start_seconds: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-server", required=True, help="llama.cpp's server, built for this CPU")
    parser.add_argument("--gguf", required=True, help="the same model in Q4_0")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("flags", nargs="*", default=DEFAULT_FLAGS, help=f"default: {' '.join(DEFAULT_FLAGS)}")
    arguments = parser.parse_args()

    threads = str(len(os.sched_getaffinity(0)))  # what XLA uses
    ascua = [sys.executable, "-P", "-m", "ascua", "serve", "--kv-tokens", POOL_TOKENS, *arguments.flags]
    llama = [arguments.llama_server, "-m", arguments.gguf, "-c", POOL_TOKENS, "-t", threads, "-np", "1"]
    with running(ascua, "/ready"):
        pass  # fills the caches, so that the next is a second start
    with running(ascua, "/ready") as ours, running(llama, "/health") as theirs:
        turns = [[decode_speed(each, arguments.tokens) for each in (ours, theirs)] for _ in range(1 + arguments.rounds)]
        resident, peak = (memory_bytes(ours.pid, field) / 1e9 for field in ("VmRSS", "VmHWM"))

    speeds = turns[1:]
    print(
        f"ascua serve {' '.join(arguments.flags)}: {threads} threads, {arguments.rounds} rounds of {arguments.tokens}"
    )
    print("Ascua, tokens/s     ", spread([our for our, _ in speeds]))
    print("llama.cpp, tokens/s ", spread([their for _, their in speeds]))
    print("Ratio, by round     ", spread([our / their for our, their in speeds]))
    print(f"Ascua's memory       {resident:.2f} GB resident, {peak:.2f} GB at its peak (both processes)")
    print(f"Ascua's second start {ours.start_seconds:.1f} s")


@contextlib.contextmanager
def running(command: list[str], ready_path: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*command, "--port", str(port)], stdout=quiet, stderr=quiet) as process:
        try:
            while not _answers(url + ready_path):
                if process.poll() is not None or time.monotonic() - started > START_SECONDS:
                    sys.exit(f"This did not start; run it to see why: {' '.join(command)}")
                time.sleep(0.1)
            yield Server(url, process.pid, time.monotonic() - started)
        finally:
            process.terminate()


def decode_speed(server: Server, tokens: int) -> float:
    """Tokens per second, from the first token's arrival to the last's."""
    fields = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body = json.dumps(fields | {"stream_options": {"include_usage": True}}).encode()
    request = urllib.request.Request(f"{server.url}/v1/completions", body, {"content-type": "application/json"})
    with urllib.request.urlopen(request) as response:
        events = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    generated = json.loads(events[-1][1].removeprefix(b"data: "))["usage"]["completion_tokens"]
    return (generated - 1) / (events[-1][0] - events[0][0])


def memory_bytes(pid: int, field: str) -> int:
    """Summed over a process and its descendants."""
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    children = [
        int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()
    ]
    return 1024 * int(kilobytes) + sum(memory_bytes(child, field) for child in children)


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} (from {min(values):.2f} to {max(values):.2f})"


def _answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


if __name__ == "__main__":
    main()
