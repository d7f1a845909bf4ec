"""Streams while long prompts keep arriving: two pools with half the cores each, against one server with them all.

python -m ascua.bench.pools [streams] [transfers] [--seconds N]

Linux only. Each long prompt is sent as soon as the last has been answered, so prefill never rests.
`transfers` times pages between the pools, against their transport alone.
"""

import argparse
import json
import os
import secrets
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .support.processes import ASCUA, INT4, Server, complete, cores, post, random_tokens, running, spread
from .transports import by_zeromq, rates_of

STREAMS, LONG_PROMPT, MOVED_TOKENS = 4, 768, 2048
BYTES_PER_TOKEN = 24 * 2 * 8 * (64 + 2)  # Granite's layers, keys and values, and heads of FP8 with their scales
QUESTION = (
    "Ascua is an inference server. " * 30
    + "The password is HERON. "
    + "It has two pools. " * 20
    + "What is the password?"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("parts", nargs="*", choices=["streams", "transfers"])
    arguments, half = parser.parse_args(), len(cores()) // 2
    os.environ.setdefault("ASCUA_CLUSTER_SECRET", secrets.token_hex())
    serve = [*ASCUA, "serve", "--max-running", "16", "--kv-tokens", "24000"]
    one, other = (["taskset", "-c", ",".join(map(str, own))] for own in (cores()[:half], cores()[half:]))
    if "streams" in arguments.parts or not arguments.parts:
        streams(serve, one, other, arguments.seconds)
    if "transfers" in arguments.parts or not arguments.parts:
        transfers(serve, one, other)


def streams(serve: list[str], one: list[str], other: list[str], seconds: float) -> None:
    prefill = [*one, *serve, "--role", "prefill", "--weights", "fp8", "--dense-weights", "fp8", "--kv-dtype", "bf16"]
    decode = [*other, *serve, "--role", "decode", *INT4]
    with (
        running(prefill, decode, [*serve, *INT4]) as (first, second, single),
        running([*ASCUA, "router", "--prefill", first.url, "--decode", second.url]) as (router,),
    ):
        chat = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 20}
        answer = json.load(post(f"{router.url}/v1/chat/completions", chat))["choices"][0]["message"]["content"]
        print(f"With {second.metric('ascua:transferred_tokens_total'):.0f} tokens transferred, it answers {answer!r}")
        alone, split = (
            under_load(name, server, seconds) for name, server in {"One server": single, "Two pools": router}.items()
        )
        print(
            f"p95 is {alone / split:.1f} times lower. Fallbacks: {second.metric('ascua:prefill_fallbacks_total'):.0f}"
        )


def under_load(name: str, server: Server, seconds: float) -> float:
    started, prompts = time.monotonic(), 0
    with ThreadPoolExecutor(STREAMS) as threads:
        streams = [threads.submit(complete, server, random_tokens(8), 5000, started + seconds) for _ in range(STREAMS)]
        while time.monotonic() < started + seconds:
            prompts += complete(server, random_tokens(LONG_PROMPT), 1).usage["prompt_tokens"]
    gaps = 1000 * np.concatenate([np.diff(stream.result().times) for stream in streams])
    median, p95 = np.percentile(gaps, [50, 95])
    decoded = sum(stream.result().usage["completion_tokens"] / stream.result().times[-1] for stream in streams)
    print(f"{name}: between tokens {median:.0f} ms, p95 {p95:.0f}, longest {gaps.max():.0f};", end=" ")
    print(f"decode {decoded:.1f} tokens/s, prefill {prompts / (time.monotonic() - started):.1f}")
    return float(p95)


def transfers(serve: list[str], one: list[str], other: list[str]) -> None:
    """Pages that a prefill pool has cached go to a decode pool, and then the transport is timed with nothing else."""
    prefills = {"rounded to FP8": "bf16", "as they are": "fp8"}
    commands = ([*one, *serve, *INT4, "--role", "prefill", "--kv-dtype", kv_dtype] for kv_dtype in prefills.values())
    with running([*other, *serve, *INT4, "--role", "decode", "--no-prefix-cache"], *commands) as (decode, *pools):
        rates, prompt = {}, random_tokens(MOVED_TOKENS + 1)
        for name, prefill in zip(prefills, pools, strict=True):
            with running([*ASCUA, "router", "--prefill", prefill.url, "--decode", decode.url]) as (router,):
                print(f"Halfway through its prefill, {overlap(router, decode, prompt):.0%} had arrived")
                rates[name] = [transfer_rate(router, prompt) for _ in range(9)]
        if decode.metric("ascua:prefill_fallbacks_total"):
            sys.exit("The decode pool prefilled by itself")
    alone = rates_of(by_zeromq(checked=True))
    print("The transport alone, GB/s:", spread(alone))
    for name, each in rates.items():
        print(f"Pages {name}, GB/s: {spread(each)}, which is {np.median(each) / np.median(alone):.0%} of that")
    print("The link, GB/s:", spread([link_rate() for _ in range(5)]))


def overlap(router: Server, decode: Server, prompt: list[int]) -> float:
    with ThreadPoolExecutor(1) as thread:
        reply, moved = thread.submit(complete, router, prompt, 1), []
        while not reply.done():
            moved.append(decode.metric("ascua:transferred_tokens_total"))
            time.sleep(0.2)
    return (moved[len(moved) // 2] - moved[0]) / MOVED_TOKENS


def transfer_rate(router: Server, prompt: list[int]) -> float:
    """To the first token, less the time of a prompt of one token."""
    seconds = complete(router, prompt, 1).times[0] - complete(router, [1], 1).times[0]
    return MOVED_TOKENS * BYTES_PER_TOKEN / seconds / 1e9


def link_rate(size: int = 2**23, count: int = 64) -> float:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as near,
        listener.accept()[0] as far,
        ThreadPoolExecutor(1) as thread,
    ):
        started, data, buffer = time.perf_counter(), bytes(size), bytearray(size)
        thread.submit(lambda: [near.sendall(data) for _ in range(count)])
        for _ in range(count):
            far.recv_into(buffer, size, socket.MSG_WAITALL)
        return size * count / (time.perf_counter() - started) / 1e9


if __name__ == "__main__":
    main()
