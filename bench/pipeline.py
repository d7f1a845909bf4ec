"""Two stages, as two hosts with half the cores each: their plans overlapping, against one plan in flight.

python -m ascua.bench.pipeline

Linux only. It times a prompt of 16 chunks, and then streams that decode.
"""

import itertools
import os
import secrets
import socket
import subprocess
import sys
import time

from ..checkpoints.folder import find_model
from ..server.engine.hosts import Hosts
from ..server.engine.messages import Request
from ..server.engine.options import DEFAULT_MODEL, Options
from ..server.engine.process.core import EngineCore
from ..server.engine.process.follower import follow
from ..server.engine.process.startup import start_core
from .support.processes import cores, random_tokens, spread
from .support.tables import print_table

CHUNK, CHUNKS, STREAMS, REPLY, ROUNDS = 64, 16, 8, 32, 5
SETTINGS = {"weights": "int4", "dense_weights": "int4", "kv_dtype": "fp8", "speculate": "off", "mesh": "pp=2"}
_ids = itertools.count()


def seconds_of(core: EngineCore, ahead: int, prompts: list[list[int]], tokens: int) -> float:
    core.ahead, started = ahead, time.perf_counter()
    core.scheduler.submit(*(Request(id=next(_ids), prompt=prompt, max_tokens=tokens) for prompt in prompts))
    while core.is_busy:
        core.step()
    return time.perf_counter() - started


def lead(options: Options) -> None:
    core, _ = start_core(DEFAULT_MODEL, find_model(DEFAULT_MODEL), options, hosts := Hosts(options))
    rows, ahead = [], core.ahead
    works = {f"A prompt of {CHUNKS} chunks": (1, CHUNKS * CHUNK, 1), f"{STREAMS} streams": (STREAMS, 2, REPLY)}
    for name, (count, length, tokens) in works.items():
        pairs = [
            [seconds_of(core, each, [random_tokens(length) for _ in range(count)], tokens) for each in (0, ahead)]
            for _ in range(ROUNDS)
        ]
        rows.append([name, *map(spread, zip(*pairs, strict=True)), spread([one / many for one, many in pairs])])
    print_table("Seconds", ["Work", "One plan in flight", "Overlapping", "Ratio"], rows)
    hosts.dismiss()


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        coordinator = f"127.0.0.1:{spare.getsockname()[1]}"
    os.environ.setdefault("ASCUA_CLUSTER_SECRET", secrets.token_hex())
    half, command = len(cores()) // 2, [sys.executable, "-P", "-m", "ascua.bench.pipeline", coordinator]
    hosts = [
        subprocess.Popen(["taskset", "-c", ",".join(map(str, own)), *command, str(index)])
        for index, own in enumerate((cores()[:half], cores()[half:]))
    ]
    sys.exit(max(host.wait() for host in hosts))


def run_host(coordinator: str, index: int) -> None:
    sizes = {"max_step_tokens": CHUNK, "max_running": STREAMS, "kv_tokens": 4 * CHUNKS * CHUNK}
    options = Options(coordinator=coordinator, hosts=2, host_index=index, **SETTINGS | sizes)  # pyright: ignore
    follow(DEFAULT_MODEL, options) if index else lead(options)


if __name__ == "__main__":
    run_host(sys.argv[1], int(sys.argv[2])) if sys.argv[1:] else main()
