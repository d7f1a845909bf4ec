"""What quantising buys on Granite, over HTTP: `python -m ascua.bench.tradeoffs [weights] [pages]`."""

import functools
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..checkpoints.folder import fetch_weights, find_model, read_config
from ..kernels.pages import PAGE_SIZE
from ..server.engine.host_memory import host_memory
from ..server.engine.hosts import Hosts
from ..server.engine.options import DEFAULT_MODEL, Options
from ..server.engine.planner.machine import claim_machine
from ..server.engine.process.opening import open_model
from ..server.engine.process.startup import choose_mesh
from .support.processes import ASCUA, Server, complete, decode_rate, random_tokens, running, spread
from .support.tables import print_table

ROUNDS = 5
PROMPT, REPLY = 16, 3 * PAGE_SIZE - 16
BF16_STREAMS = 16  # that the memory is sized for
PREEMPTIONS = "vllm:num_preemptions_total"


def weights() -> None:
    commands = (
        [*ASCUA, "serve", "--kv-tokens", "1024", "--max-running", "1", "--weights", each, "--dense-weights", each]
        for each in ("int4", "fp8")
    )
    with running(*commands) as servers:
        prompts = (random_tokens(64) for _ in range(1 + ROUNDS))
        speeds = np.array([[decode_rate(server, [prompt], 128) for server in servers] for prompt in prompts])[1:]
    columns = [*speeds.T, speeds[:, 0] / speeds[:, 1]]
    print_table("One stream, in tokens/s", ["INT4", "FP8", "Ratio"], [[spread(list(each)) for each in columns]])


def pages() -> None:
    """Both servers get the same --memory-fraction, and size their own pools."""
    flags = ["--weights", "int4", "--dense-weights", "int4", "--max-context", str(PROMPT + REPLY), "--no-prefix-cache"]
    flags += ["--memory-fraction", str(_fraction_for(BF16_STREAMS * (PROMPT + REPLY)))]
    with running(*([*ASCUA, "serve", *flags, "--kv-dtype", each] for each in ("bf16", "fp8"))) as servers:
        most = [_most_streams(server, guess) for server, guess in zip(servers, (1, 1.9), strict=True)]
        counts = sorted({BF16_STREAMS // 2, *most})
        rates = np.array([[[_load(each, count)[0] for each in servers] for count in counts] for _ in range(2)])
    rows = [[count, *map(spread, rates[:, index].T.tolist())] for index, count in enumerate(counts)]
    print_table("Output tokens/s, prefill included", ["Streams", "bf16 pages", "FP8 pages"], rows)
    peaks = np.median(rates, axis=0).max(axis=0)
    print(f"Most streams with none preempted: {most[0]} and {most[1]}, or {most[1] / most[0]:.2f} times")
    print(f"Peak throughput: {peaks[0]:.0f} and {peaks[1]:.0f} tokens/s, or {peaks[1] / peaks[0] - 1:+.0%}")


def _fraction_for(bf16_tokens: int) -> float:
    options = Options(weights="int4", dense_weights="int4", max_context=PROMPT + REPLY, kv_tokens=bf16_tokens)
    fetch_weights(DEFAULT_MODEL, folder := find_model(DEFAULT_MODEL))
    _, whole = open_model(folder, read_config(folder), options)
    footprint = choose_mesh(whole, options, claim_machine(options, Hosts(options)))[0].footprint
    return (footprint.weights + footprint.working + footprint.pool + 1024) / host_memory()


def _most_streams(server: Server, guess: float) -> int:
    @functools.cache
    def fits(count: int) -> bool:
        return _load(server, count)[1]

    start = round(guess * BF16_STREAMS)
    if fits(start):
        return next(count for count in itertools.count(start) if not fits(count + 1))
    return next(count for count in reversed(range(start)) if fits(count))


def _load(server: Server, count: int) -> tuple[float, bool]:
    """Output tokens per second, and whether all the streams ran together with none preempted."""
    before, started = server.metric(PREEMPTIONS), time.monotonic()
    with ThreadPoolExecutor(count) as threads:
        streams = list(threads.map(lambda _: complete(server, random_tokens(PROMPT), REPLY).times, range(count)))
    rate = count * REPLY / (time.monotonic() - started)
    together = max(times[0] for times in streams) < min(times[REPLY // 2] for times in streams)
    return rate, together and server.metric(PREEMPTIONS) == before


if __name__ == "__main__":
    benchmarks = {"weights": weights, "pages": pages}
    if unknown := set(sys.argv[1:]) - set(benchmarks):
        sys.exit(f"There is no benchmark {min(unknown)!r}; choose from {', '.join(benchmarks)}.")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
